"""Rearranges an attention call for the vendor kernels, which want keys in order or packed."""

from itertools import accumulate
from typing import NamedTuple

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
    if call.ordered_slots() is None:
        return "the keys are not in order in the cache"
    return None


def in_reach(call: Attention) -> Keys:
    """Just the keys that some query can see, in order. `ordered_slots` must not be None."""
    key, value, mask, _, kept, clean = call.keys
    slots = call.ordered_slots()
    assert slots is not None
    mask = None if mask is None else mask.narrow(1, *slots)
    return Keys(key.narrow(1, *slots), value.narrow(1, *slots), mask, slots[1], kept, clean)


def lone_query_keys(call: Attention) -> tuple[Keys, Tensor | None]:
    """For a single query: the slots to read, where they lie, and which of them it sees, `[B or 1, slots]`."""
    keys = call.keys
    if call.ordered_slots() is not None:
        keys = in_reach(call).cleaned()
        return keys, keys.mask
    return keys, visible_slots(call)


def visible_slots(call: Attention) -> Tensor:
    """Which slots the last query sees, `[B or 1, slots]`."""
    positions = call.keys.slot_positions()
    return (positions >= 0) & (call.keys.length - 1 - positions <= call.reach()[0])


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
    spans *= call.query.shape[0]
    return [queries for queries, _ in spans], [keys for _, keys in spans]


def pack(call: Attention) -> Packed:
    queries, keys = sequence_lengths(call)
    per_row = sum(keys) // call.query.shape[0]
    key, value = (tensor[:, -per_row:].flatten(0, 1).contiguous() for tensor in in_reach(call)[:2])
    return Packed(
        call.query.flatten(0, 1).contiguous(), key, value, list(accumulate(queries)), list(accumulate(keys))
    )
