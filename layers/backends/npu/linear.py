"""Ascend multiplies 16-bit activations by 8- and 4-bit integer weights, without expanding them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES, needs_gradient
from layers.backends.custom_ops.linear import opaque_in_graphs
from layers.backends.npu import devices
from layers.backends.ops import LinearCall
from layers.backends.vendor.refusals import unknown_field_refusal
from layers.quantization.formats import BITS, decode_scales
from layers.quantization.tensor import QuantizedTensor

_LONGEST_SIDE = 65_535
_TOP_BITS = 0x88888888 - 2**32  # of the eight 4-bit codes in an int32


def _depth(weight: QuantizedTensor) -> int:
    """Count the codes of a row, padding included."""
    return weight.codes.shape[1] * 8 // BITS[weight.code]


def weight_refusal(weight: Tensor, dtype: torch.dtype) -> str | None:
    if not isinstance(weight, QuantizedTensor) or weight.code not in ("int8", "int4"):
        return "it takes weights of int8 or int4"
    families = ("310P", "A2", "A3", "950") if weight.code == "int8" else ("A2", "A3", "950")
    if reason := devices.refusal("npu_weight_quant_batchmatmul", families, devices.HALF_DTYPES, dtype):
        return reason
    if weight.shape[0] < 2:
        return "it cannot tell that a single row is transposed"
    if _depth(weight) > _LONGEST_SIDE:
        return f"it takes at most {_LONGEST_SIDE:,} input features, not {_depth(weight):,}"
    return None


def input_refusal(x: Tensor) -> str | None:
    if type(x) not in PLAIN_TYPES or x.numel() == 0:
        return "it takes a plain input that is not empty"
    device = x.device.type
    if not x.is_meta and torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype:
        return "autocast asks for another dtype than the input's"
    return None


def refusal(call: LinearCall) -> str | None:
    for weight in call.weights:
        if reason := weight_refusal(weight, call.input.dtype):
            return reason
    if needs_gradient(call.input, *call.biases):
        return "it has no backward"
    return input_refusal(call.input) or unknown_field_refusal(call, "input", "weights", "biases", "gated")


def _in_code_order(x: Tensor, weight: QuantizedTensor) -> Tensor:
    """Give `x`, `[M, columns]`, a column for each code of a row, with zeros for the padding."""
    if weight.order is not None:
        x = F.pad(x, (0, 1)).index_select(1, weight.order)
    lacking = _depth(weight) - x.shape[1]
    return F.pad(x, (0, lacking)) if lacking else x.contiguous()


def factors(scales: Tensor, zeros: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Return the scales and the offsets that the operators take. A weight is `(code + offset) * scale`."""
    scales = scales if scales.is_floating_point() else decode_scales(scales)
    return scales.to(dtype), None if zeros is None else -zeros.to(dtype)


def _operands(weight: QuantizedTensor, start: int, stop: int, dtype: torch.dtype) -> list[Tensor | None]:
    """Return the transposed codes, scales and offsets of some rows."""

    def by_row(part: Tensor) -> Tensor:
        if weight.block_rows == 1:
            return part[start:stop]
        return part.index_select(0, torch.arange(start, stop, device=part.device) // weight.block_rows)

    codes, zeros = weight.codes[start:stop], None if weight.zeros is None else by_row(weight.zeros)
    scales, offsets = factors(by_row(weight.scales), zeros, dtype)
    if weight.code == "int8":
        codes = codes.view(torch.int8)
    else:
        # Its 4-bit codes are signed. Flipping their top bits takes 8 from ours, and the offsets give it back.
        # The flip comes last, since torch_npu sees that words are transposed only if they are a whole tensor.
        codes = codes.view(torch.int32) ^ _TOP_BITS
        offsets = torch.full_like(scales, 8) if offsets is None else offsets + 8
    # With one group a row, only a single axis suits every SoC.
    return [codes.t(), *(None if x is None else x.t().squeeze(0) for x in (scales, offsets))]


def _linear(x: Tensor, weight: QuantizedTensor, bias: Tensor | None) -> Tensor:
    rows, count = _in_code_order(x.reshape(-1, x.shape[-1]), weight), weight.shape[0]
    bias = None if bias is None else bias.to(torch.float32 if x.dtype == torch.bfloat16 else x.dtype)
    calls = -(-count // _LONGEST_SIDE)  # an output head has more rows than one call takes
    outputs = [
        devices.library().npu_weight_quant_batchmatmul(
            rows,
            *_operands(weight, start, stop, x.dtype),
            bias=None if bias is None else bias[start:stop].contiguous(),
            antiquant_group_size=weight.group if weight.group < rows.shape[1] else 0,
        )
        for start, stop in [(count * i // calls, count * (i + 1) // calls) for i in range(calls)]
    ]
    return (outputs[0] if calls == 1 else torch.cat(outputs, dim=1)).view(*x.shape[:-1], count)


# The `npugraph_ex` of torch_npu 2.13 raises if it sees the operator in a graph, but can capture it.
_product = opaque_in_graphs("linear_npu", _linear)


def project(call: LinearCall) -> list[Tensor]:
    outputs = [_product(call.input, *pair) for pair in zip(call.weights, call.biases, strict=True)]
    return [F.silu(outputs[0]) * outputs[1]] if call.gated else outputs
