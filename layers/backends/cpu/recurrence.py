"""The native causal convolution and gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.attention import paging_fields
from layers.backends.cpu.native import DTYPES, address, adjacent_channels, strided
from layers.backends.custom_ops.recurrence import opaque_in_graphs
from layers.backends.ops import ConvolutionCall, DeltaRuleCall, Keys, Paging


def _as_one_head(x: Tensor) -> Tensor:
    return adjacent_channels(x)[:, :, None]


def _paging(recent: Tensor, ring: Tensor | None, paging: Paging | None) -> dict[str, Any]:
    pages = recent if ring is None else ring
    return paging_fields(recent, Keys(pages, pages, None, paging))


def convolution_refusal(call: ConvolutionCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the convolution by itself"
    return native.refusal((call.input, call.ring, call.weight))


def convolve(call: ConvolutionCall) -> Tensor:
    x, weight = _as_one_head(call.input), call.weight.contiguous()
    output = x.new_empty(call.input.shape)
    native.run(native.kernels.convolve(
        **_paging(x, call.ring, call.paging), dtype=DTYPES[x.dtype], weight_dtype=DTYPES[weight.dtype],
        input=strided(x), ring=strided(call.ring), weight=weight.data_ptr(), output=output.data_ptr(),
        channels=weight.shape[0], taps=weight.shape[2], dilation=call.dilation,
        threads=torch.get_num_threads(),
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
    native.run(native.kernels.recur(
        **_paging(x, ring, call.paging), dtype=DTYPES[x.dtype], input=strided(x), ring=strided(ring),
        gates=strided(gates), gate_ring=strided(gate_ring), output=output.data_ptr(),
        heads=output.shape[2], key_heads=call.key_heads, key_size=call.key_size, value_size=output.shape[3],
        states=address(call.states), spans=address(call.spans),
        passes=1 if call.spans is None else call.spans.shape[0], threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


recur = opaque_in_graphs("recur_cpu", _recur)
