"""Two Triton launches run a mixture's experts, float or quantized, wherever each lies and with no sync."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from layers._support.torch_state import storage_refusal
from layers.backends.common.moe import opaque_in_graphs
from layers.backends.cuda import devices, kernels
from layers.backends.cuda.linear import Tile, Weight, input_refusal, weight_refusal
from layers.backends.ops import MoECall
from layers.backends.reference import moe as reference
from layers.backends.vendor.grouped_moe import call_refusal
from layers.quantization.tensor import QuantizedTensor


class _Experts(NamedTuple):
    addresses: Tensor  # int64 [experts, 3, 4], of each weight's parts
    alignment: int  # in bytes, of all codes
    gate: Weight  # the first expert's, like which all others are
    down: Weight


def _form(matrix: Tensor) -> tuple[object, ...]:
    if not isinstance(matrix, QuantizedTensor):
        return (matrix.dtype,)
    parts = [(name, part.dtype, part.shape) for name, part in matrix.parts().items()]
    return matrix.code, matrix.block_rows, matrix.group, parts


def _weights_refusal(call: MoECall) -> str | None:
    gate, down = _form(call.matrices[0]), _form(call.matrices[2])
    for i, matrix in enumerate(call.matrices):
        if reason := weight_refusal(matrix, call.tokens.device):
            return reason
        if _form(matrix) != (down if i % 3 == 2 else gate):
            return "it takes one format for all gate and up weights, and one for all down weights"
    return None


def refusal(call: MoECall) -> str | None:
    tokens = call.tokens
    reason = input_refusal(tokens) or storage_refusal(call.weights, call.chosen)
    if (reason := reason or call_refusal(call)) or torch.compiler.is_compiling():
        return reason
    return call.once(("triton", tokens.device), lambda: _weights_refusal(call))


def _experts(call: MoECall) -> _Experts:
    addresses = [0] * (12 * (max(call.numbers) + 1))
    for i, matrix in enumerate(call.matrices):
        start = 12 * call.numbers[i // 3] + 4 * (i % 3)
        addresses[start : start + 4] = (0 if x is None else x.data_ptr() for x in Weight.of(matrix).parts)
    table = devices.addresses(tuple(addresses), call.tokens.device)
    return _Experts(table, math.gcd(16, *addresses[::4]), *map(Weight.of, call.matrices[0:3:2]))


def _mix(call: MoECall) -> Tensor:
    if call.derived is None and _weights_refusal(call):  # which a graph cannot ask while it is traced
        return reference.mix(call)
    table, alignment, gate, down = call.once("addresses", lambda: _experts(call))
    x, chosen, top_k = call.tokens.contiguous(), call.chosen.flatten().contiguous(), call.chosen.shape[1]
    count, experts = chosen.numel(), table.numel() // 12
    tile = Tile.of(count // experts, x.dtype)
    choices = None if tile.tokens == 1 else chosen.argsort()
    limit = math.inf if call.limit is None else call.limit

    def half(x: Tensor, weight: Weight, shares: Tensor | None, dtype: torch.dtype) -> Tensor:
        width = weight.format[1]
        output = x.new_empty((count, width), dtype=dtype)
        kernels.launch(
            kernels.source("linear_kernel").project_experts, tile.grid(count, width), x, output, chosen,
            choices, shares, table, count, experts, limit, *weight.parts, *weight.format, *tile, top_k,
            alignment,
        )  # fmt: skip
        return output

    inner = half(x, gate, None, x.dtype)
    results = half(inner, down, call.weights.float().contiguous(), torch.float32)
    return results.view(*call.chosen.shape, -1).sum(dim=1).to(x.dtype)


mix = opaque_in_graphs("mix_triton", _mix)
