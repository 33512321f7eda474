"""`varlen_attn` runs FlashAttention over a band of keys. Paged keys are packed for it first."""

import functools
import inspect
from collections.abc import Callable, Collection
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import constant_in_graphs
from layers._support.transfer import integers_on
from layers.backends.cuda import devices
from layers.backends.ops import AttentionCall, Paging
from layers.backends.ops.attention import packed_positions
from layers.backends.vendor import packing
from layers.backends.vendor.block_tables import once_per_step, read_once
from layers.backends.vendor.merge_sinks import has_sinks, merge_sinks


@functools.cache
def _parameters(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters


@constant_in_graphs
def _takes(name: str) -> bool:
    from torch.nn.attention.varlen import varlen_attn

    return name in _parameters(varlen_attn)


def refusal(call: AttentionCall) -> str | None:
    if not devices.has_flash(call.query.device):
        return "it needs a CUDA device of compute capability 8.0 or above"
    if not _takes("window_size"):
        return "before torch 2.11 it takes no scale and no window"
    trains = call.needs_gradient()  # its log-sum-exp has no gradient
    if reason := packing.option_refusal(call, kept=not trains, sinks=not trains):
        return reason
    if call.query.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, not {call.query.dtype}"
    if call.scale == 0:
        return "it takes a scale above 0"
    size, value_size = packing.head_sizes(call)
    most = 192 if trains else 256  # its backward needs more shared memory than some devices have
    if size < value_size or size % 8 or size > most:
        return f"it takes a multiple of 8 channels up to {most} and values no wider, not {size, value_size}"
    if call.keys.paging is None or call.keys.mask is not None or torch.compiler.is_compiling():
        return packing.band_refusal(call)
    read_once(call.keys.paging)
    queries, keys = packing.sequence_lengths(call)
    if max(queries) > 1 and sum(n for own, n in zip(queries, keys, strict=True) if own == 1) > sum(queries):
        return "it would mostly copy the keys of rows that decode"
    return None


def _cu_seqlens(call: AttentionCall, lengths: list[int]) -> Tensor:
    device = call.query.device
    if call.cu_seqlens_k is None and call.keys.paging is None:  # all alike, and in a graph symbolic
        return torch.arange(0, (len(lengths) + 1) * lengths[0], lengths[0], dtype=torch.int32, device=device)
    ends = 0, *accumulate(lengths)
    return once_per_step(call.keys.paging, ("ends", ends), lambda: integers_on(device, ends, torch.int32))


def _places(call: AttentionCall, paging: Paging, keys: list[int]) -> tuple[Tensor, Tensor]:
    """Locate the last `keys` of each row that has queries, one row after another."""
    counts = iter(keys)
    of_every_row = [next(counts) if queries else 0 for queries in paging.read(call.query.shape[1])[1]]
    rows, positions = packed_positions(paging.lengths, _cu_seqlens(call, of_every_row).long(), sum(keys))
    return paging.locate(positions, rows)


def attend(call: AttentionCall) -> Tensor:
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    query, (queries, keys) = call.query.flatten(0, 1).contiguous(), packing.sequence_lengths(call)
    if (paging := call.keys.paging) is None:
        key, value = packing.pack(call)[1:3]
    else:
        places = once_per_step(paging, ("packed keys", call.window), lambda: _places(call, paging, keys))
        key, value = (pages[places].to(query.dtype).contiguous() for pages in call.keys[:2])
    size, value_size = packing.head_sizes(call)
    if value_size < size:  # as DeepSeek's are
        value = F.pad(value, (0, size - value_size))

    behind = -1 if call.window is None else min(call.window - 1, max(keys))  # -1 is no limit
    options: dict[str, Any] = {"scale": call.scale, "window_size": (behind, 0 if call.causal else behind)}
    if (group := query.shape[1] // key.shape[1]) > 1 and _takes("enable_gqa"):
        options["enable_gqa"] = True
    elif group > 1:
        key, value = (x.repeat_interleave(group, dim=1) for x in (key, value))
    # Told of at most one query a row, it takes it that every row has one, and lays its log-sum-exp out anew.
    output, lse = varlen_attn(
        query, key, value, _cu_seqlens(call, queries), _cu_seqlens(call, keys), max(2, *queries), max(keys),
        return_aux=AuxRequest(lse=True), **options,
    )  # fmt: skip
    tokens = call.query.shape[:2]
    output = output[:, :, :value_size].contiguous().unflatten(0, tokens)
    return merge_sinks(call, output, lse.t().unflatten(0, tokens) if has_sinks(call) else None)
