"""These kernels run the causal convolution and the gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers.backends.cpu import native
from layers.backends.cpu.native import kernels
from layers.backends.custom_ops.backward import Passes, with_backward
from layers.backends.custom_ops.recurrence import opaque_in_graphs
from layers.backends.ops import ConvolutionCall, DeltaRuleCall, Paging, PlainDeltaRuleCall
from layers.backends.reference import recurrence as reference


def _as_one_head(x: Tensor) -> Tensor:
    return kernels.adjacent_channels(x)[:, :, None]


def _paging_arguments(paging: Paging | None) -> dict[str, Tensor | None]:
    if paging is None:
        return {}
    return {"cu_seqlens": paging.cu_seqlens, "block_table": paging.table, "lengths": paging.lengths}


def convolution_refusal(call: ConvolutionCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the convolution by itself"
    return native.refusal((call.input, call.ring, call.weight), differentiable=call.ring is None)


def _convolve(call: ConvolutionCall) -> Tensor:
    x, weight = _as_one_head(call.input), call.weight.contiguous()
    offsets = None if call.offsets is None else call.offsets.contiguous()
    output = new_result(x, call.input.shape)
    native.run(kernels.convolve(
        input=x, ring=call.ring, **_paging_arguments(call.paging), taps=weight.shape[2],
        dilation=call.dilation, weight=weight, offsets=offsets, output=output,
        threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


def _convolve_backward(
    gradients: list[Tensor], x: Tensor, weight: Tensor, offsets: Tensor | None, dilation: int
) -> list[Tensor]:
    x, d_output = _as_one_head(x), _as_one_head(gradients[0].resolve_neg())
    by_distance = weight[:, 0].T.flip(0).float().contiguous()
    offsets = None if offsets is None else offsets.contiguous()
    d_input, d_weight = new_result(x, x.shape), torch.empty_like(by_distance)
    native.run(kernels.convolve_backward(
        input=x, taps=weight.shape[2], dilation=dilation, weight=by_distance, offsets=offsets,
        d_output=d_output, d_input=d_input, d_weight=d_weight, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return [d_input[:, :, 0], d_weight.flip(0).T[:, None].contiguous().to(weight.dtype)]


def _uncached(x: Tensor, weight: Tensor, offsets: Tensor | None, dilation: int) -> ConvolutionCall:
    return ConvolutionCall(x, None, None, weight, dilation, offsets)


_convolve_uncached = with_backward(
    "convolve_cpu",
    "Tensor x, Tensor weight, Tensor? offsets, int dilation",
    Passes(
        lambda *arguments: [_convolve(_uncached(*arguments))],
        _convolve_backward,
        lambda x, *others: [x.new_empty(x.shape)],
        lambda *arguments: [reference.convolve(_uncached(*arguments))],
        operands=2,
    ),
)


def convolve(call: ConvolutionCall) -> Tensor:
    if call.ring is not None:
        return _convolve(call)
    return _convolve_uncached(call.input, call.weight, call.offsets, call.dilation)[0]


def plain_refusal(call: PlainDeltaRuleCall) -> str | None:
    return native.refusal(call[:6], differentiable=True)


def _operands(call: PlainDeltaRuleCall) -> dict[str, Any]:
    """Return the kernels' first arguments, which have the names of the call's fields."""
    heads = map(kernels.adjacent_channels, call[:3])
    others = (None if x is None else x.contiguous() for x in call[3:6])
    return dict(zip(call._fields, (*heads, *others, *call[6:]), strict=True))


def _plain_results(*arguments: Any) -> list[Tensor]:
    call = PlainDeltaRuleCall(*arguments)
    return [new_result(call.value, call.value.shape), call.strength.new_empty(call.state_shape())]


def _plain_forward(*arguments: Any) -> list[Tensor]:
    operands, (output, last) = _operands(PlainDeltaRuleCall(*arguments)), _plain_results(*arguments)
    native.run(
        kernels.recur_plain(**operands, output=output, last_state=last, threads=torch.get_num_threads())
    )
    return [output, last]


def _notes_size(call: PlainDeltaRuleCall, threads: int) -> int:
    """Bound the floats that `DeltaBackwardArgs` asks for: a state and 32 tokens' notes for each chunk."""
    batch, heads, key_size, value_size = call.state_shape()
    chunk = (value_size + 15) * (key_size + 31) + 32 * (value_size + 63)
    return min(threads, batch * heads) * (call.value.shape[1] // 32 + 1) * chunk + 16


def _plain_backward(gradients: list[Tensor], *arguments: Any) -> list[Tensor]:
    call, threads = PlainDeltaRuleCall(*arguments), torch.get_num_threads()
    operands, (query, _, value, strength) = _operands(call), call[:4]
    d_output, d_last = (
        kernels.adjacent_channels(gradients[0].resolve_neg()),
        gradients[1].resolve_neg().contiguous(),
    )
    # The gradients of heads that share a key are added up before they are rounded.
    shared = value.shape[2] != query.shape[2]
    shape = *value.shape[:3], query.shape[3]
    d_query, d_key = (new_result(strength if shared else query, shape) for _ in range(2))
    d_value, d_state = _plain_results(*arguments)
    d_strength, d_log_decay = (strength.new_empty(strength.shape) for _ in range(2))
    notes = new_result(strength, (_notes_size(call, threads),))
    native.run(kernels.recur_backward(
        **operands, d_output=d_output, d_last_state=d_last, d_query=d_query, d_key=d_key, d_value=d_value,
        d_strength=d_strength, d_log_decay=d_log_decay, d_state=d_state, threads=threads, notes=notes,
    ))  # fmt: skip
    if shared:
        d_query, d_key = (
            x.unflatten(2, (query.shape[2], -1)).sum(3).to(query.dtype) for x in (d_query, d_key)
        )
    return [d_query, d_key, d_value, d_strength, d_log_decay, *([] if call.state is None else [d_state])]


_recur_plain = with_backward(
    "recur_plain_cpu",
    "Tensor query, Tensor key, Tensor value, Tensor strength, Tensor log_decay, Tensor? state, float scale, "
    "bool unit_length",
    Passes(
        _plain_forward,
        _plain_backward,
        _plain_results,
        lambda *arguments: reference.recur_plain(PlainDeltaRuleCall(*arguments)),
        operands=6,
    ),
)


def recur_plain(call: PlainDeltaRuleCall) -> tuple[Tensor, Tensor]:
    output, last = _recur_plain(*call)
    return output, last


def refusal(call: DeltaRuleCall) -> str | None:
    return native.refusal((call.input, call.gates, call.states), differentiable=call.states is None)


def _recur(call: DeltaRuleCall) -> Tensor:
    if call.states is None or call.spans is None:
        return recur_plain(call.plain())[0]
    x, gates = _as_one_head(call.input), _as_one_head(call.gates)
    ring, gate_ring = call.rings or (None, None)
    output = x.new_empty(call.output_shape())
    native.run(kernels.recur(
        heads=output.shape[2], key_heads=call.key_heads, key_size=call.key_size, value_size=output.shape[3],
        input=x, ring=ring, **_paging_arguments(call.paging), gates=gates, gate_ring=gate_ring, output=output,
        states=call.states, passes=call.spans.shape[0], spans=call.spans,
        threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


recur = opaque_in_graphs("recur_cpu", _recur)
