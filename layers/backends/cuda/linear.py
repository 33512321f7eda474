"""Triton multiplies a few tokens by a quantized weight where it lies, and expands it in one pass for many."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import needs_gradient, storage_refusal
from layers.backends.cuda import kernels
from layers.backends.custom_ops.linear import opaque_in_graphs
from layers.backends.ops import HeadProductCall, LinearCall
from layers.backends.reference import linear as reference
from layers.quantization.tensor import QuantizedTensor

_MOST_TOKENS = 64  # beyond these, an expansion and cuBLAS take less time than decoding in every tile
_MOST_EXPANDED = 2**27  # weights at a time
_SCALE_DTYPES = (*kernels.DTYPES, torch.uint8)


class Weight(NamedTuple):
    """This is a weight as the kernels take it. `linear_kernel` explains the fields."""

    parts: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # codes, scales, zeros and order
    format: tuple[str, int, int, int, int, int]  # CODE, WIDTH, DEPTH, COUNT, BLOCK_ROWS and GROUP

    @staticmethod
    def of(weight: Tensor) -> "Weight":
        width, depth = weight.shape
        if not isinstance(weight, QuantizedTensor):
            return Weight((weight, None, None, None), ("float", width, depth, depth, 1, 1))
        weight.check()
        count = depth if weight.order is None else len(weight.order)
        parts = weight.codes, weight.scales, weight.zeros, weight.order
        return Weight(parts, (weight.code, width, depth, count, weight.block_rows, weight.group))


class Tile(NamedTuple):
    """One program multiplies this many tokens by `width` rows of a weight, `depth` codes at a time."""

    tokens: int
    width: int
    depth: int

    @staticmethod
    def of(tokens: int, dtype: torch.dtype) -> "Tile":
        """Choose the tile for about this many tokens per weight."""
        if tokens < 2:
            return Tile(1, 4, 1024)
        if dtype == torch.float32:  # which has no matrix units, and holds both sides in registers
            return Tile(16, 32, 32)
        return Tile(16, 32, 256) if tokens <= 16 else Tile(64, 64, 64)

    def grid(self, tokens: int, width: int) -> tuple[int]:
        return (-(-tokens // self.tokens) * -(-width // self.width),)


def weight_refusal(weight: Tensor, device: torch.device) -> str | None:
    if weight.device != device:
        return f"the input is on {device}, but a weight is on {weight.device}"
    if isinstance(weight, QuantizedTensor):
        return None if weight.scales.dtype in _SCALE_DTYPES else f"it takes no {weight.scales.dtype} scales"
    if weight.dtype not in kernels.DTYPES or not weight.is_contiguous():
        return "it takes contiguous weights of float32, bfloat16 or float16"
    return storage_refusal(weight)


def input_refusal(x: Tensor) -> str | None:
    return (
        kernels.product_refusal(x) or storage_refusal(x) or ("the input is empty" if x.numel() == 0 else None)
    )


def _needs_torch(x: Tensor, *others: Tensor | None) -> bool:
    return needs_gradient(x, *others) or torch.is_autocast_enabled(x.device.type)


def refusal(call: LinearCall) -> str | None:
    x, quantized = call.input, [x for x in call.weights if isinstance(x, QuantizedTensor)]
    if not quantized:
        return "PyTorch's product takes float weights"
    if torch.compiler.is_compiling() and _needs_torch(x, *call.weights, *call.biases):
        return "in a graph it runs as one operator, which has no backward and no autocast"
    for weight in quantized:
        if reason := weight_refusal(weight, x.device):
            return reason
    return input_refusal(x) or storage_refusal(*call.biases)


def project(call: LinearCall) -> list[Tensor]:
    x, outputs = call.input, []
    for weight, bias in zip(call.weights, call.biases, strict=True):
        if not isinstance(weight, QuantizedTensor):
            outputs += reference.project(LinearCall(x, [weight], [bias]))
        else:
            outputs.append(_product(x, weight, bias))
    return [F.silu(outputs[0]) * outputs[1]] if call.gated else outputs


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (width, depth), stored = weight.shape, Weight.of(weight)
    tokens = x.numel() // depth
    if tokens > _MOST_TOKENS or _needs_torch(x, bias):
        step, outputs = max(1, _MOST_EXPANDED // depth), []
        for start in range(0, width, step):
            stop = min(width, start + step)
            own = None if bias is None else bias[start:stop]
            outputs += reference.project(LinearCall(x, [_expanded(stored, x.dtype, start, stop)], [own]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
    output, tile = x.new_empty((*x.shape[:-1], width)), Tile.of(tokens, x.dtype)
    kernels.launch(
        kernels.source("linear_kernel").project, tile.grid(tokens, width), x.contiguous(), output,
        None if bias is None else bias.contiguous(), tokens, *stored.parts, *stored.format, *tile,
    )  # fmt: skip
    return output


_product = opaque_in_graphs("linear_triton", _linear)


def _expanded(weight: Weight, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    (depth, count), (tile_width, tile_depth) = weight.format[2:4], (16, 256)
    output = weight.parts[0].new_empty((stop - start, depth), dtype=dtype)
    kernels.launch(
        kernels.source("linear_kernel").expand, (-(-len(output) // tile_width), -(-count // tile_depth)),
        output, start, stop, *weight.parts, *weight.format, tile_width, tile_depth,
    )  # fmt: skip
    return output


def heads_refusal(call: HeadProductCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the expansion by itself"
    return refusal(LinearCall(call.input, [call.matrices.weight], [None]))


def multiply_heads(call: HeadProductCall) -> Tensor:
    weight = call.matrices.weight
    values = _expanded(Weight.of(weight), call.input.dtype, 0, len(weight))
    return reference.multiply_heads(call._replace(matrices=call.matrices._replace(weight=values)))
