"""Ascend's fused attention reads pages in place, including DeepSeek's latents.

It takes the lengths as integers on the host. A graph has none, so there every row counts as filling its
pages, and a mask does the rest.
"""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers.backends.npu import attention
from layers.backends.npu.masks import Attended, Dense, band
from layers.backends.npu.store import is_head_major
from layers.backends.ops import AttentionCall, SplitLatents
from layers.backends.vendor import block_tables, packing
from layers.backends.vendor.block_tables import OwnPaging, once_per_step, paging_of
from layers.backends.vendor.merge_sinks import has_sinks, merge_sinks
from layers.backends.vendor.packing import head_sizes

_MOST_LATENT_QUERIES = 16


def _is_latent(call: AttentionCall) -> bool:
    return isinstance(call.keys, SplitLatents)


def _is_decode(call: AttentionCall) -> bool:
    return call.query.shape[1] == 1 and not packing.is_packed(call)


def _needs_decode_mask(call: AttentionCall) -> bool:
    lengths_suffice = paging_of(call).is_on_host() and not block_tables.starts_inside_a_page(call)
    return call.keys.mask is not None or not lengths_suffice


class _Extent(NamedTuple):
    width: int  # of the table to pass
    lengths: list[int]
    pages: int  # that all rows use together


def _extent(call: AttentionCall) -> _Extent:
    paging = paging_of(call)

    def measure() -> _Extent:
        width, size = block_tables.pages_in_reach(call), paging.page_size
        if _is_decode(call):  # under a mask the order is free, so a ring's page need not come twice
            width = min(width, paging.table.shape[1])
        if not paging.is_on_host():
            return _Extent(width, [width * size] * call.query.shape[0], width * call.query.shape[0])
        lengths = [min(length, width * size) for length in block_tables.lengths_in_table(call)]
        return _Extent(width, lengths, sum(-(-length // size) for length in lengths))

    return once_per_step(paging, ("extent", call.window), measure)


def _latent_refusal(call: AttentionCall) -> str | None:
    if has_sinks(call):
        return "over latents it gives no log-sum-exp, which sinks need"
    if call.window is not None or _needs_decode_mask(call):  # only later CANNs have them, and never the 950
        return "over latents it takes no window and no dense mask, which padding and graphs need"
    if packing.is_packed(call) or call.query.shape[1] > _MOST_LATENT_QUERIES:
        return f"over latents it takes a batch of up to {_MOST_LATENT_QUERIES} queries a row"
    if call.query.shape[2] > attention.MOST_LATENT_HEADS:
        return f"over latents it takes up to {attention.MOST_LATENT_HEADS} heads, not {call.query.shape[2]}"
    return None


def _pools_refusal(call: AttentionCall) -> str | None:
    key, value = call.keys[:2]
    if is_head_major(key) is None or is_head_major(key) != is_head_major(value):
        return "it takes pages that are contiguous, by token or by head"
    if not is_head_major(key) and key.shape[2] * key.shape[3] > 65_535:
        return "it takes at most 65,535 channels of keys for a token"
    if key.shape[3] != value.shape[3]:
        return f"over pages it takes keys and values of one size, not {head_sizes(call)}"
    if packing.is_packed(call) and (reason := attention.packed_size_refusal(call)):
        return reason
    return attention.heads_refusal(call) or attention.batched_size_refusal(key.shape[3])


def _rows_refusal(call: AttentionCall) -> str | None:
    paging = paging_of(call)
    if torch.compiler.is_compiling() and not (_is_decode(call) and isinstance(paging, OwnPaging)):
        return "in a graph it serves decode steps over our own caches only"
    if call.keys.mask is not None and not _is_decode(call):
        return "it takes padding for single queries only"
    block_tables.read_once(paging)
    if paging.cu_seqlens is not None:
        counts = paging.read(0)[1]
        if min(counts) == 0 or max(counts) == 1 or len(counts) > attention.MOST_SEQUENCES:
            return (
                f"packed, it takes up to {attention.MOST_SEQUENCES:,} rows, none empty and not all decoding"
            )
    if reason := block_tables.garbage_refusal(call):
        return reason
    extent = _extent(call)
    if extent.pages > call.keys.key.shape[0]:
        return "the rows together reach more pages than there are, since some come twice"
    return attention.decode_refusal(call.query.shape[1], max(extent.lengths))


def refusal(call: AttentionCall) -> str | None:
    if reason := attention.inference_refusal(call, attention.INFER, kept=True):
        return reason
    if call.keys.paging is None:
        return "the keys are not in pages"
    if call.keys.key.dtype != call.query.dtype:
        return f"the pages are {call.keys.key.dtype}, but the query is {call.query.dtype}"
    step, most = (16, 1024) if packing.is_packed(call) else (16 if _is_decode(call) else 128, 512)
    if (size := call.keys.paging.page_size) % step or size > most:
        return f"for these queries its page size is a multiple of {step} up to {most}, not {size}"
    return (_latent_refusal if _is_latent(call) else _pools_refusal)(call) or _rows_refusal(call)


def _decode_mask(call: AttentionCall, table: block_tables.Table) -> Dense | None:
    """Hide what lies behind the window, since the operator ignores the band for one query."""
    if not _needs_decode_mask(call):
        return None
    paging, mask = paging_of(call), call.keys.mask
    slots, lengths = table.pages.shape[1] * paging.page_size, table.lengths[:, None]
    age = (lengths + (slots - 1) - torch.arange(slots, device=lengths.device)) % slots
    visible = age < (lengths if call.window is None else lengths.clamp(max=min(call.window, slots)))
    return Dense.of((visible if mask is None else visible & mask[table.pages.long()].flatten(1))[:, None])


def _attend_latents(call: AttentionCall, options: dict[str, Any]) -> Attended:
    query, query_rope = attention.latent_queries(call.query)
    key_rope, latents = (x[:, :, 0] for x in call.keys[:2])
    options = {**options, "query_rope": query_rope, "key_rope": key_rope}
    output, _ = attention.run_infer(call, "BSND", query, latents, latents, **options)
    return Attended(output[:, :, : call.query.shape[2]], None)


def attend(call: AttentionCall) -> Tensor:
    paging, extent = paging_of(call), _extent(call)
    table = once_per_step(
        paging, ("table", call.window), lambda: block_tables.table_in_reach(call, extent.width)
    )
    options = {
        "block_table": table.pages,
        "block_size": paging.page_size,
        "actual_seq_lengths_kv": extent.lengths,
    }
    dense = None
    if not _is_decode(call):
        options.update(band(call))
    else:
        dense = once_per_step(paging, ("mask", call.window), lambda: _decode_mask(call, table))
    if dense is not None:
        options["atten_mask"] = dense.hidden
    if paging.cu_seqlens is not None:
        options["actual_seq_lengths"] = list(accumulate(paging.read(0)[1]))

    if _is_latent(call):
        found = _attend_latents(call, options)
    else:
        by_head = is_head_major(call.keys.key)
        key, value = (x.transpose(1, 2) if by_head else x.flatten(2) for x in call.keys[:2])
        layout = "TND" if paging.cu_seqlens is not None else "BNSD" if by_head else "BSND"
        found = attention.run_infer(call, layout, call.query, key, value, **options)
    # Only padding can hide all keys from a query.
    return merge_sinks(call, *(found if dense is None or call.keys.mask is None else dense.finish(found)))
