"""These kernels run the causal convolution and the gated delta rule."""

import torch
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.native import kernels
from layers.backends.custom_ops.recurrence import opaque_in_graphs
from layers.backends.ops import ConvolutionCall, DeltaRuleCall, Paging


def _as_one_head(x: Tensor) -> Tensor:
    return kernels.adjacent_channels(x)[:, :, None]


def _paging_arguments(paging: Paging | None) -> dict[str, Tensor | None]:
    if paging is None:
        return {}
    return {"cu_seqlens": paging.cu_seqlens, "block_table": paging.table, "lengths": paging.lengths}


def convolution_refusal(call: ConvolutionCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the convolution by itself"
    return native.refusal((call.input, call.ring, call.weight))


def convolve(call: ConvolutionCall) -> Tensor:
    x, weight = _as_one_head(call.input), call.weight.contiguous()
    output = x.new_empty(call.input.shape)
    native.run(kernels.convolve(
        input=x, ring=call.ring, **_paging_arguments(call.paging), taps=weight.shape[2],
        dilation=call.dilation, weight=weight, output=output, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


def refusal(call: DeltaRuleCall) -> str | None:
    if call.states is None and torch.compiler.is_compiling():
        return "a graph without a cache traces the reference"
    return native.refusal((call.input, call.gates, call.states))


def _recur(call: DeltaRuleCall) -> Tensor:
    x, gates = _as_one_head(call.input), _as_one_head(call.gates)
    ring, gate_ring = call.rings or (None, None)
    output = x.new_empty(call.output_shape())
    native.run(kernels.recur(
        heads=output.shape[2], key_heads=call.key_heads, key_size=call.key_size, value_size=output.shape[3],
        input=x, ring=ring, **_paging_arguments(call.paging), gates=gates, gate_ring=gate_ring, output=output,
        states=call.states, passes=1 if call.spans is None else call.spans.shape[0], spans=call.spans,
        threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


recur = opaque_in_graphs("recur_cpu", _recur)
