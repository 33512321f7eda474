"""Rearranges an attention call for the vendor kernels, which want keys in order or packed."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from layers.backends.calls import Attention, Keys


def option_refusal(call: Attention, *, sinks: bool = False, dropout: bool = False) -> str | None:
    """The options that no such kernel has, and those that this one lacks."""
    if call.softcap is not None:
        return "it has no soft cap"
    if call.keys.kept is not None:
        return "it cannot keep the first tokens"
    if call.sinks is not None and not sinks:
        return "it has no learned sinks"
    if call.dropout and not dropout:
        return "it has no dropout"
    return None


def band_refusal(call: Attention) -> str | None:
    """Why the keys that each query sees are not a band that two integers describe."""
    if call.keys.mask is not None:
        return "padding would need a dense mask"
    paging = call.keys.paging
    if torch.compiler.is_compiling() and (paging is not None or call.bounds is not None):
        return "a graph cannot read the lengths"
    if paging is not None and (paging.totals is not None or len(set(paging.read(0)[0])) > 1):
        return "the rows have unequal lengths"
    return None


def in_reach(call: Attention) -> Keys:
    """Just the keys that some query can see, in order and in the query's dtype. Pages are copied."""
    keys, count = call.keys, call.keys_in_reach()
    if keys.paging is not None:
        if not torch.compiler.is_compiling() and call.query.shape[1] > 1:
            count = min(count, max(keys.paging.read(0)[0]))
        keys = keys.last(count)
    key, value, mask = (x if x is None else x[:, -count:] for x in keys[:3])
    return Keys(key.to(call.query.dtype), value.to(call.query.dtype), mask, None, keys.kept)  # type: ignore[union-attr]


def is_packed(call: Attention) -> bool:
    paging = call.keys.paging
    return call.bounds is not None or (paging is not None and paging.totals is not None)


class Packed(NamedTuple):
    """`[T, N, D]` tensors, and for each sequence that has queries the running totals, without a leading 0."""

    query: Tensor
    key: Tensor
    value: Tensor
    query_ends: list[int]
    key_ends: list[int]


def sequence_lengths(call: Attention) -> tuple[list[int], list[int]]:
    """Queries and keys in reach, for each sequence that has queries."""
    behind, _ = call.reach()
    spans = [
        (end - query, end - max(begin, query - behind))
        for begin, query, end in call.sequences()
        if end > query
    ]
    spans *= call.query.shape[0] if call.keys.paging is None else 1
    return [queries for queries, _ in spans], [keys for _, keys in spans]


def pack(call: Attention) -> Packed:
    queries, keys = sequence_lengths(call)
    per_row = sum(keys) // call.query.shape[0]
    key, value = (tensor[:, -per_row:].flatten(0, 1).contiguous() for tensor in in_reach(call)[:2])
    return Packed(
        call.query.flatten(0, 1).contiguous(), key, value, list(accumulate(queries)), list(accumulate(keys))
    )
