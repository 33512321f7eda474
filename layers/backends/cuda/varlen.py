"""`varlen_attn` runs FlashAttention over a band of keys, or over pages in place."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import constant_in_graphs
from layers.backends.common.page_format import CUDA_PAGE_SIZE
from layers.backends.cuda import devices
from layers.backends.ops import AttentionCall
from layers.backends.vendor import block_tables, packing
from layers.backends.vendor.merge_sinks import has_sinks, merge_sinks


@functools.cache
def _parameters(function: Callable[..., Any]) -> Collection[str]:
    return inspect.signature(function).parameters


@constant_in_graphs
def _version_refusal(*needed: str) -> str | None:
    from torch.nn.attention.varlen import varlen_attn

    lacking = [name for name in needed if name not in _parameters(varlen_attn)]
    return f"in torch {torch.__version__} it takes no {', '.join(lacking)}" if lacking else None


def _shared_refusal(call: AttentionCall, *needed: str) -> str | None:
    if not devices.has_flash(call.query.device):
        return "it needs a CUDA device of compute capability 8.0 or above"
    heads, kv_heads = packing.head_counts(call)
    trains = call.needs_gradient()  # its log-sum-exp has no gradient
    reason = _version_refusal("scale", "window_size", *(["enable_gqa"] if heads != kv_heads else []), *needed)
    if reason := reason or packing.option_refusal(call, kept=not trains, sinks=not trains):
        return reason
    if call.query.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, not {call.query.dtype}"
    if call.scale == 0:
        return "it takes a scale above 0"
    size, value_size = packing.head_sizes(call)
    most = 192 if trains else 256  # its backward needs more shared memory than some devices have
    if size != value_size or size % 8 or size > most:
        return f"it takes one head size, a multiple of 8 up to {most}, not {size} and {value_size}"
    return None


def _run(
    call: AttentionCall,
    key: Tensor,
    value: Tensor,
    cu_seqlens: tuple[Tensor, Tensor],
    max_seqlens: tuple[int, int],
    **pages: Any,
) -> Tensor:
    """Launch the kernel. `cu_seqlens` and `max_seqlens` are those of the queries and of the keys."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    behind = -1 if call.window is None else min(call.window - 1, max_seqlens[1])  # -1 is no limit
    options: dict[str, Any] = {
        "scale": call.scale,
        "window_size": (behind, 0 if call.causal else behind),
        **pages,
    }
    if call.query.shape[2] != key.shape[-2]:
        options["enable_gqa"] = True
    query, tokens = call.query.flatten(0, 1).contiguous(), call.query.shape[:2]
    # Told of at most one query a row, it takes it that every row has one, and lays its log-sum-exp out anew.
    max_seqlens = max(2, max_seqlens[0]), max_seqlens[1]
    output, lse = varlen_attn(
        query, key, value, *cu_seqlens, *max_seqlens, return_aux=AuxRequest(lse=True), **options
    )
    return merge_sinks(
        call, output.unflatten(0, tokens), lse.t().unflatten(0, tokens) if has_sinks(call) else None
    )


def _even_cu_seqlens(call: AttentionCall, count: int) -> Tensor:
    end = (call.query.shape[0] + 1) * count
    return torch.arange(0, end, count, dtype=torch.int32, device=call.query.device)


def refusal(call: AttentionCall) -> str | None:
    return _shared_refusal(call) or packing.band_refusal(call)


def attend(call: AttentionCall) -> Tensor:
    _, key, value, query_ends, key_ends = packing.pack(call)
    queries, keys = packing.sequence_lengths(call)
    if call.cu_seqlens_k is None:
        cu_seqlens = _even_cu_seqlens(call, queries[0]), _even_cu_seqlens(call, keys[0])
    else:
        cu_seqlens = (
            devices.uploaded((0, *query_ends), key.device),
            devices.uploaded((0, *key_ends), key.device),
        )
    return _run(call, key, value, cu_seqlens, (max(queries), max(keys)))


def paged_refusal(call: AttentionCall) -> str | None:
    key, value, mask, paging, _ = call.keys
    if paging is None:
        return "the keys are not in pages"
    if reason := _shared_refusal(call, "block_table", "num_splits"):
        return reason
    if paging.page_size % CUDA_PAGE_SIZE:
        return f"its page size is a multiple of {CUDA_PAGE_SIZE}, not {paging.page_size}"
    if key.dtype != call.query.dtype:
        return f"the pages are {key.dtype}, but the query is {call.query.dtype}"
    if mask is not None:
        return "padding would need a dense mask"
    if not isinstance(paging, block_tables.OwnPaging) and not (_is_aligned(key) and _is_aligned(value)):
        return "it reads heads that start on multiples of 16 bytes"
    return block_tables.garbage_refusal(call)


def _is_aligned(pages: Tensor) -> bool:
    offset = 0 if torch.compiler.is_compiling() else pages.storage_offset()
    return all(step % 8 == 0 for step in (offset, *pages.stride()[:3]))


def _paged_arguments(call: AttentionCall) -> tuple[tuple[Tensor, Tensor], tuple[int, int], dict[str, Any]]:
    paging, width, queries = (
        block_tables.paging_of(call),
        block_tables.pages_in_reach(call),
        call.query.shape[1],
    )
    table = block_tables.table_in_reach(call, width)
    lengths = table.lengths.int()
    if paging.cu_seqlens is None:
        cu_seqlens_q = _even_cu_seqlens(call, queries)
    else:
        cu_seqlens_q = paging.cu_seqlens.int()
        queries = max(paging.read(0)[1]) if paging.is_on_host() else queries
    max_keys = max(block_tables.lengths_in_table(call)) if paging.is_on_host() else width * paging.page_size
    cu_seqlens = cu_seqlens_q, F.pad(lengths.cumsum(dim=0, dtype=torch.int32), (1, 0))
    # Where it splits the keys, it writes every row's output to row 0, and may write past the output.
    return (
        cu_seqlens,
        (queries, max_keys),
        {"block_table": table.pages, "seqused_k": lengths, "num_splits": 1},
    )


def attend_pages(call: AttentionCall) -> Tensor:
    cu_seqlens, max_seqlens, pages = block_tables.once_per_step(
        block_tables.paging_of(call), ("varlen", call.window), lambda: _paged_arguments(call)
    )
    return _run(call, call.keys.key, call.keys.value, cu_seqlens, max_seqlens, **pages)
