"""These kernels write keys into pages and attend to them, with a backward and every option but dropout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers._support.torch_state import storage_refusal
from layers.backends.cpu import native
from layers.backends.cpu.native import kernels
from layers.backends.custom_ops.attention import Passes, opaque_in_graphs, with_autograd
from layers.backends.ops import AttentionCall, StoreCall
from layers.backends.reference.attention import attend_blocks


def refusal(call: AttentionCall) -> str | None:
    query, keys, _, _, _, _, dropout, sinks, kept_query, cu_seqlens_k, _, first_keys, slopes, _, _ = call
    if dropout:
        return "it has no dropout"
    differentiable = keys.paging is None and keys.key.dtype == query.dtype
    tensors = query, keys.key, keys.value, sinks, kept_query, slopes
    reason = native.refusal(tensors, keys, differentiable=differentiable)
    if reason or (cu_seqlens_k is None and first_keys is None):
        return reason
    return storage_refusal(cu_seqlens_k, call.cu_seqlens_q, first_keys)


def launch(
    kernel: Callable[..., Any], call: AttentionCall, output: Tensor, log_sums: Tensor | None, **more: Any
) -> None:
    """Run a kernel whose arguments start with `AttentionArgs` and go on with `more`."""
    (
        query, (key, value, mask, paging, kept), window, causal, scale, softcap, _, sinks, kept_query,
        cu_seqlens, cu_seqlens_q, first_keys, slopes, window_ahead, _,
    ) = call  # fmt: skip
    adjacent = kernels.adjacent_channels
    query, key, value = adjacent(query), adjacent(key), adjacent(value)
    mask = None if mask is None else mask.contiguous()
    sinks = None if sinks is None else sinks.float().contiguous()
    slopes = None if slopes is None else slopes.float().contiguous()
    table = lengths = None
    if paging is not None:
        cu_seqlens, table, lengths = paging.cu_seqlens, paging.table, paging.lengths
    if kept is not None:
        more = dict(
            kept_positions=kept.positions.contiguous(), kept_rows=kept.rows,
            kept_query=query if kept_query is None else adjacent(kept_query),
            kept_key=adjacent(kept.key), kept_value=adjacent(kept.value), **more,
        )  # fmt: skip
    native.run(kernel(
        query=query, key=key, value=value, cu_seqlens=cu_seqlens, block_table=table, lengths=lengths,
        first_keys=first_keys, cu_seqlens_q=cu_seqlens_q, mask=mask, log_sums=log_sums, output=output,
        sinks=sinks, alibi_slopes=slopes, window=window, causal=causal, window_ahead=window_ahead,
        scale=scale, softcap=softcap, threads=torch.get_num_threads(), **more,
    ))  # fmt: skip


def _empty_notes(call: AttentionCall) -> list[Tensor]:
    """Allocate the output before it is rounded, and each row's log-sum-exp."""
    rows = call.query.shape[:3]
    shapes = (*rows, call.keys.value.shape[3]), rows
    return [new_result(call.query, shape, torch.float32) for shape in shapes]


def _forward(call: AttentionCall, generator: object) -> list[Tensor]:
    output, log_sums = _empty_notes(call)
    launch(kernels.attend, call, output, log_sums)
    own = call.new_result()  # the caller may write to it
    own[..., : output.shape[3]] = output
    if call.with_lse:
        own[..., -1] = log_sums
    return [own, output, log_sums]


def _backward(
    call: AttentionCall, generator: object, gradient: Tensor, notes: list[Tensor], sums: AttentionCall
) -> None:
    output, log_sums = (note.contiguous() for note in notes)  # a hook on saved tensors may have moved them
    log_sum_gradient = None
    if call.with_lse:
        gradient, log_sum_gradient = gradient[..., :-1].to(call.query.dtype), gradient[..., -1].contiguous()
    gradient, expected = kernels.adjacent_channels(gradient), torch.empty_like(log_sums)
    query, key, value, sinks, kept_query, kept_key, kept_value = sums.operands()
    launch(
        kernels.attend_backward, call, output, log_sums, output_gradient=gradient,
        log_sum_gradient=log_sum_gradient, expected=expected,
        query_gradient=query, key_gradient=key, value_gradient=value,
        kept_query_gradient=query if kept_query is None else kept_query,
        kept_key_gradient=kept_key, kept_value_gradient=kept_value,
    )  # fmt: skip
    if sinks is not None and call.sinks is not None:  # a sink is a key whose value is zero
        weights = (call.sinks.float().clamp_max(torch.finfo(torch.float32).max) - log_sums).exp()
        sinks -= (weights * expected).sum(dim=(0, 1))


def _infer(call: AttentionCall) -> Tensor:
    if call.with_lse:
        return _forward(call, None)[0]
    batch, queries, heads, _ = call.query.shape
    output = new_result(call.query, (batch, queries, heads, call.keys.value.shape[3]))
    launch(kernels.attend, call, output, None)
    return output


_infer_in_graph = opaque_in_graphs("attend_cpu", _infer)
_train = with_autograd("train_attention_cpu", Passes(_forward, _backward, _empty_notes, attend_blocks))


def attend(call: AttentionCall) -> Tensor:
    if call.keys.paging is None and call.needs_gradient():  # paged keys that need one were refused
        return _train(call)
    return _infer_in_graph(call) if torch.compiler.is_compiling() else _infer(call)


def store_refusal(call: StoreCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler writes in place by itself"
    key, value, pages, _ = call
    return native.refusal((key, value, pages.key, pages.value), pages)


def store(call: StoreCall) -> None:
    key, value, (key_pages, value_pages, mask, paging, _), _ = call
    key, value = kernels.adjacent_channels(key), kernels.adjacent_channels(value)
    mask = None if mask is None else mask.contiguous()
    native.run(kernels.store(
        key=key, key_pages=key_pages, cu_seqlens=paging and paging.cu_seqlens,
        block_table=paging and paging.table, lengths=paging and paging.lengths,
        value=value, value_pages=value_pages, mask=mask,
    ))  # fmt: skip
