"""The Triton attention takes a few queries per row, and reads their keys in place, in pages or not."""

from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import storage_refusal
from layers.backends.cuda import devices, kernels
from layers.backends.cuda.kernels import power_of_two
from layers.backends.custom_ops.attention import opaque_in_graphs
from layers.backends.ops import NOWHERE, AttentionCall, Places
from layers.backends.vendor import packing
from layers.backends.vendor.block_tables import once_per_step
from layers.backends.vendor.merge_sinks import has_sinks, merge_sinks

_MOST_QUERIES = 16  # of a row. Each reads the keys anew, which only a few draft tokens can afford
_LEAST_BLOCK = 16  # of either side of a product
_TILE_BYTES = 40 * 1024  # of the keys and values of one block of tokens; two fit any GPU's shared memory
_LEAST_SPLIT, _MOST_SPLITS = 128, 64  # keys in a split, and splits of one query's keys
_JOINED_CHANNELS = 128


def _block(size: int) -> int:
    return max(_LEAST_BLOCK, power_of_two(size))


def _channel_blocks(call: AttentionCall) -> tuple[int, int, int]:
    """Return the blocks for the leading channels of a key, for its other channels, and for a value."""
    size, value_size = packing.head_sizes(call)
    leading = max(_LEAST_BLOCK, 1 << (size.bit_length() - 1))
    return leading, _block(size - leading) if size > leading else 0, _block(value_size)


def _token_bytes(call: AttentionCall) -> int:
    return sum(_channel_blocks(call)) * max(call.query.itemsize, call.keys.key.itemsize)


def _has_few_queries(call: AttentionCall) -> bool:
    paging, tokens = call.keys.paging, call.query.shape[1]
    if paging is None:
        return tokens == 1 and call.cu_seqlens_k is None
    if paging.cu_seqlens is None:
        return tokens <= _MOST_QUERIES
    if paging.is_on_host():
        return max(paging.read(0)[1]) <= _MOST_QUERIES
    return tokens <= _MOST_QUERIES * len(paging.lengths)


def refusal(call: AttentionCall) -> str | None:
    query, (key, value, mask, _, _) = call.query, call.keys
    reason = kernels.product_refusal(query) or kernels.refusal(key)
    reason = reason or storage_refusal(query, key, value, mask)
    if reason := reason or packing.option_refusal(call, softcap=True, kept=True, sinks=True):
        return reason
    if key.stride(3) != 1 or value.stride(3) != 1:
        return "it reads heads whose channels are adjacent"
    if call.needs_gradient():
        return "it has no backward"
    if not _has_few_queries(call):
        return f"it takes up to {_MOST_QUERIES} queries a row over pages, and otherwise one"
    if key.itemsize > query.itemsize or (key.itemsize == query.itemsize and key.dtype != query.dtype):
        return f"it would round pages of {key.dtype} to the query's {query.dtype}"
    if _LEAST_BLOCK * _token_bytes(call) > _TILE_BYTES:
        return f"heads of {packing.head_sizes(call)} in {query.dtype} do not fit in shared memory"
    return None


def _splits(call: AttentionCall, programs: int) -> int:
    """Choose into how many parts each query's keys are split, so that a small batch fills the device."""
    wanted = -(-2 * devices.multiprocessors(call.query.device) // programs)
    return power_of_two(min(wanted, -(-call.keys_in_reach() // _LEAST_SPLIT), _MOST_SPLITS))


def _rows(call: AttentionCall) -> tuple[Tensor | None, Tensor | None, Tensor | None, int]:
    """Return the kernel's `table`, `rows`, `lengths` and `queries`. A packed token is a row of its own."""
    paging, tokens = call.keys.paging, call.query.shape[1]
    if paging is None:
        return None, None, None, tokens
    if paging.cu_seqlens is None:
        return paging.table.contiguous(), None, paging.lengths.contiguous(), tokens
    rows, positions = Places.of(paging, tokens)
    return paging.table.contiguous(), rows, positions + 1, 1


def _arguments(call: AttentionCall) -> tuple[tuple[int, int, int], list[Any]]:
    """Return the grid, and the arguments of the kernel in order, which hold its two new outputs."""
    query, (key, value, mask, paging, _) = call.query.contiguous(), call.keys
    batch, tokens, heads, size = query.shape
    kv_heads, value_size = value.shape[2:]
    group = heads // kv_heads
    grid = batch * tokens, kv_heads * -(-group // _LEAST_BLOCK)
    splits = once_per_step(paging, ("splits", call.window, grid), lambda: _splits(call, grid[0] * grid[1]))
    table, rows, lengths, queries = once_per_step(paging, "token rows", lambda: _rows(call))

    dtype = torch.float32 if splits > 1 or has_sinks(call) else query.dtype
    output = query.new_empty((batch, tokens, heads, splits * value_size), dtype=dtype)
    lse = query.new_empty((batch, tokens, heads * splits), dtype=torch.float32)
    token_block = min(128, power_of_two(_TILE_BYTES // _token_bytes(call) + 1) // 2)
    return (*grid, splits), [
        query, output, lse, key, *key.stride()[:3], value, *value.stride()[:3],
        None if mask is None else mask.contiguous(), table, rows, lengths, key.shape[0],
        1 if table is None else table.shape[1], key.shape[1], queries, call.window or NOWHERE, call.scale,
        call.softcap or 0.0, 1 if paging is None else paging.page_size, heads, group, size, value_size,
        _LEAST_BLOCK, token_block, *_channel_blocks(call), call.softcap is not None,
    ]  # fmt: skip


def _attend(call: AttentionCall) -> Tensor:
    query, source = call.query, kernels.source("paged_kernel")
    grid, arguments = _arguments(call)
    output, lse = parts = arguments[1:3]
    kernels.launch(source.attend, grid, *arguments, num_stages=2)
    if (splits := grid[2]) > 1:
        size, dtype = call.keys.value.shape[3], torch.float32 if has_sinks(call) else query.dtype
        output = query.new_empty((*query.shape[:3], size), dtype=dtype)
        lse = query.new_empty(query.shape[:3], dtype=torch.float32)
        blocks = lse.numel(), -(-size // _JOINED_CHANNELS)
        kernels.launch(source.join, blocks, *parts, output, lse, splits, size, _JOINED_CHANNELS)
    return merge_sinks(call, output, lse).to(query.dtype)


attend = opaque_in_graphs("attend_triton", _attend)
