"""Native window attention and its backward, with every option but dropout, and the write into pages."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers._support.torch_state import storage_refusal
from layers.backends.cpu import native
from layers.backends.cpu.native import DTYPES, address, adjacent_channels, strided
from layers.backends.custom_ops.attention import Passes, opaque_in_graphs, with_autograd
from layers.backends.ops import AttentionCall, Keys, StoreCall
from layers.backends.reference.attention import attend_blocks
from layers.backends.vendor.block_tables import OwnPaging

_FARTHEST = 2**40  # past any length, yet safe to multiply by a head count


def _index_refusal(keys: Keys, cu_seqlens_k: Tensor | None = None) -> str | None:
    paging = keys.paging
    if paging is None or isinstance(paging, OwnPaging):
        return storage_refusal(keys.mask, cu_seqlens_k)
    return storage_refusal(keys.mask, paging.table, paging.lengths, paging.cu_seqlens)


def refusal(call: AttentionCall) -> str | None:
    keys = call.keys
    if call.dropout:
        return "it has no dropout"
    tensors = call.query, keys.key, keys.value, call.sinks, call.kept_query
    differentiable = keys.paging is None and keys.key.dtype == call.query.dtype
    return native.refusal(tensors, differentiable=differentiable) or _index_refusal(keys, call.cu_seqlens_k)


def paging_fields(new: Tensor, keys: Keys, cu_seqlens_k: Tensor | None = None) -> dict[str, Any]:
    paging, (rows, tokens) = keys.paging, new.shape[:2]
    table, lengths, cu_seqlens = (
        (None, None, cu_seqlens_k) if paging is None else (paging.table, paging.lengths, paging.cu_seqlens)
    )
    return {
        "sequences": rows if cu_seqlens is None else cu_seqlens.shape[0] - 1,
        "tokens": tokens,
        "page_size": keys.key.shape[1],
        "table_width": 0 if table is None else table.shape[1],
        "table": address(table),
        "lengths": address(lengths),
        "totals": address(cu_seqlens),
    }


def launch(
    kernel: Callable[..., Any], call: AttentionCall, output: Tensor, log_sums: Tensor | None, **more: Any
) -> None:
    keys, kept = call.keys, call.keys.kept
    query, key, value = map(adjacent_channels, (call.query, keys.key, keys.value))
    _, _, heads, head_size = query.shape
    _, _, kv_heads, value_size = value.shape
    mask = None if keys.mask is None else keys.mask.contiguous()
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    behind, ahead = call.reach()
    kept_query = kept_key = kept_value = kept_positions = None
    if kept is not None:
        kept_query = query if call.kept_query is None else adjacent_channels(call.kept_query)
        kept_key, kept_value = adjacent_channels(kept.key), adjacent_channels(kept.value)
        kept_positions = kept.positions.contiguous()

    native.run(kernel(
        **paging_fields(query, keys, call.cu_seqlens_k), dtype=DTYPES[query.dtype], page_dtype=DTYPES[key.dtype],
        query=strided(query), key=strided(key), value=strided(value), output=output.data_ptr(),
        mask=address(mask), sinks=address(sinks),
        heads=heads, kv_heads=kv_heads, head_size=head_size, value_size=value_size,
        behind=min(behind, _FARTHEST), ahead=min(ahead, _FARTHEST), causal=call.causal,
        scale=call.scale, softcap=call.softcap or 0.0,
        kept=0 if kept_positions is None else kept_positions.shape[1],
        kept_query=strided(kept_query), kept_key=strided(kept_key), kept_value=strided(kept_value),
        kept_positions=address(kept_positions), kept_rows=address(kept and kept.rows),
        threads=torch.get_num_threads(), log_sums=address(log_sums), **more,
    ))  # fmt: skip


def _attend(call: AttentionCall) -> Tensor:
    batch, queries, heads, _ = call.query.shape
    output = new_result(call.query, (batch, queries, heads, call.keys.value.shape[3]))
    launch(native.kernels.attend, call, output, None)
    return output


def _empty_notes(call: AttentionCall) -> list[Tensor]:
    """The output before it is rounded, and each row's log-sum-exp."""
    rows = call.query.shape[:3]
    shapes = (*rows, call.keys.value.shape[3]), rows
    return [new_result(call.query, shape, torch.float32) for shape in shapes]


def _forward(call: AttentionCall, generator: object) -> list[Tensor]:
    output, log_sums = _empty_notes(call)
    launch(native.kernels.attend, call, output, log_sums)
    own = new_result(call.query, output.shape).copy_(output)  # the caller may write to it
    return [own, output, log_sums]


def _backward(
    call: AttentionCall, generator: object, gradient: Tensor, notes: list[Tensor], sums: AttentionCall
) -> None:
    output, log_sums = (note.contiguous() for note in notes)  # a hook on saved tensors may have moved them
    gradient, expected = adjacent_channels(gradient), torch.empty_like(log_sums)
    query, key, value, sinks, kept_query, kept_key, kept_value = sums.operands()
    launch(
        native.kernels.attend_backward, call, output, log_sums,
        output_gradient=strided(gradient), expected=expected.data_ptr(),
        query_gradient=strided(query), key_gradient=strided(key), value_gradient=strided(value),
        kept_query_gradient=strided(query if kept_query is None else kept_query),
        kept_key_gradient=strided(kept_key), kept_value_gradient=strided(kept_value),
    )  # fmt: skip
    if sinks is not None and call.sinks is not None:  # a sink is a key whose value is zero
        weights = (call.sinks.float().clamp_max(torch.finfo(torch.float32).max) - log_sums).exp()
        sinks -= (weights * expected).sum(dim=(0, 1))


_infer = opaque_in_graphs("attend_cpu", _attend)
_train = with_autograd("train_attention_cpu", Passes(_forward, _backward, _empty_notes, attend_blocks))


def attend(call: AttentionCall) -> Tensor:
    return _train(call) if call.needs_gradient() else _infer(call)


def store_refusal(call: StoreCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler writes in place by itself"
    return native.refusal((call.key, call.value, *call.pages[:2])) or _index_refusal(call.pages)


def store(call: StoreCall) -> None:
    key, pages = adjacent_channels(call.key), call.pages
    value = None if call.value is None else adjacent_channels(call.value)
    _, _, heads, head_size = key.shape
    mask = None if pages.mask is None else pages.mask.contiguous()
    native.run(native.kernels.store(
        **paging_fields(key, pages), dtype=DTYPES[key.dtype], page_dtype=DTYPES[pages.key.dtype],
        key=strided(key), key_pages=strided(pages.key),
        value=strided(value), value_pages=strided(pages.value), mask=address(mask),
        heads=heads, head_size=head_size, value_size=pages.value.shape[3],
    ))  # fmt: skip
