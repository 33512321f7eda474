"""The native linear layers and RMS norm. Weights are read as stored and widened in registers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.native import DTYPES, adjacent_channels, strided
from layers.backends.ops import HeadProductCall, LinearCall, NormCall, SinkhornCall
from layers.quantization.formats import BITS
from layers.quantization.tensor import QuantizedTensor, is_reordered, put_together, taken_apart

_FEW_ROWS = 16  # up to here a product is bound by reading the weights
HAS_BFLOAT16_UNITS = native.LOAD_ERROR is None and native.kernels.has_bfloat16_units()
_CODES = {code: number for number, code in enumerate(BITS, start=1)}
_SCALE_DTYPES = DTYPES | {torch.uint8: 3}


def product_refusal(x: Tensor, weights: Sequence[Tensor | None], rows: int) -> str | None:
    """The conditions of every kernel that multiplies about this many `rows` of `x` by each weight."""
    plain: list[Tensor] = []
    for weight in weights:
        if isinstance(weight, QuantizedTensor):
            if not weight.is_cpu or weight.scales.dtype not in _SCALE_DTYPES:
                return f"it does not take {weight.scales.dtype} scales on {weight.device}"
            if weight.requires_grad and torch.is_grad_enabled():
                return "it has no backward"
        elif weight is not None:
            plain.append(weight)
    if reason := native.refusal((x, *plain)):
        return reason
    if torch.is_autocast_enabled("cpu"):
        return "autocast chooses the dtype"
    if x.numel() == 0:
        return "the input is empty"
    if HAS_BFLOAT16_UNITS and rows > _FEW_ROWS and x.dtype == torch.bfloat16:  # noqa: SIM102
        if all(weight is None or weight.dtype == x.dtype for weight in weights):
            return "PyTorch's product is faster on this processor's bfloat16 units"
    for weight in plain:
        if not weight.is_contiguous():
            return "the weights must be contiguous"
    return None


def described(weight: Tensor | None) -> tuple[Any, ...] | None:
    """As the kernels' `Weight`."""
    if not isinstance(weight, QuantizedTensor):
        return None if weight is None else (weight.data_ptr(), DTYPES[weight.dtype])
    weight.check()
    return (
        weight.codes.data_ptr(), _SCALE_DTYPES[weight.scales.dtype], _CODES[weight.code],
        weight.scales.data_ptr(), native.address(weight.zeros), weight.block_rows, weight.group,
    )  # fmt: skip


def refusal(call: LinearCall) -> str | None:
    x = call.input
    return product_refusal(x, call.weights + call.biases, x.numel() // max(1, x.shape[-1]))


def project(call: LinearCall) -> list[Tensor]:
    x, weights, biases, gated = call
    if torch.compiler.is_compiling():
        return _project_op(x, *taken_apart(weights), biases, gated)
    return _project(x, weights, biases, gated)


def _project(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], gated: bool) -> list[Tensor]:
    if not any(map(is_reordered, weights)):
        return _launch(x, weights, biases, gated)
    outputs = [
        _launch(_in_order(x, w), [w], [bias], False)[0] for w, bias in zip(weights, biases, strict=True)
    ]
    return [F.silu(outputs[0]) * outputs[1]] if gated else outputs


def _in_order(x: Tensor, weight: Any) -> Tensor:
    """The input's channels in the order of the weight's codes."""
    return F.pad(x, (0, 1)).index_select(-1, weight.order) if is_reordered(weight) else x


def _launch(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], gated: bool) -> list[Tensor]:
    x = x.contiguous()
    *tokens, depth = x.shape
    widths = [weight.shape[0] for weight in weights]
    outputs = [x.new_empty((*tokens, width)) for width in (widths[:1] if gated else widths)]
    native.run(native.kernels.project(
        dtype=DTYPES[x.dtype], input=x.data_ptr(), rows=x.numel() // depth, depth=depth,
        weights=list(map(described, weights)), biases=list(map(described, biases)),
        outputs=list(map(Tensor.data_ptr, outputs)) * (2 if gated else 1), widths=widths, gated=gated,
        threads=torch.get_num_threads(),
    ))  # fmt: skip
    return outputs


@torch.library.custom_op("ropewalk::project_cpu", mutates_args=())
def _project_op(
    x: Tensor, firsts: list[Tensor], others: list[Tensor | None], formats: list[int],
    biases: list[Tensor | None], gated: bool,
) -> list[Tensor]:  # fmt: skip
    return _project(x, put_together(firsts, others, formats), biases, gated)


@_project_op.register_fake
def _(x: Tensor, firsts: list[Tensor], others: Any, formats: Any, biases: Any, gated: bool) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], first.shape[0])) for first in (firsts[:1] if gated else firsts)]


def heads_refusal(call: HeadProductCall) -> str | None:
    return product_refusal(call.input, [call.matrices.weight], 1)


def multiply_heads(call: HeadProductCall) -> Tensor:
    x, (weight, first, rows, transposed) = call
    width = rows if transposed else weight.shape[1]
    if torch.compiler.is_compiling():
        return _multiply_heads_op(x, width, first, transposed, *taken_apart([weight]))
    return _multiply_heads(x, width, first, transposed, weight)


def _multiply_heads(x: Tensor, width: int, first: int, transposed: bool, weight: Tensor) -> Tensor:
    heads, depth = x.shape[2:]
    share, (rows, columns) = weight.shape[0] // heads, (width, depth) if transposed else (depth, width)
    if weight.shape != (heads * share, columns) or not 0 <= first <= share - rows:
        raise ValueError(f"a weight of {list(weight.shape)} does not fit an input of shape {list(x.shape)}")
    order = weight.order if isinstance(weight, QuantizedTensor) else None
    if order is not None:  # the kernel sees the columns as their codes lie
        x, width = (_in_order(x, weight), width) if transposed else (x, len(order))
    output = x.new_empty((*x.shape[:3], width))
    tokens = adjacent_channels(x.flatten(0, 1)[None])
    native.run(native.kernels.multiply_heads(
        dtype=DTYPES[x.dtype], input=strided(tokens), weight=[described(weight)], output=output.data_ptr(),
        tokens=tokens.shape[1], heads=heads, depth=x.shape[3], width=width, share=share, first=first,
        transposed=transposed, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output if order is None or transposed else output.index_select(3, order.argsort()[:columns])


@torch.library.custom_op("ropewalk::multiply_heads_cpu", mutates_args=())
def _multiply_heads_op(
    x: Tensor, width: int, first: int, transposed: bool, firsts: list[Tensor], others: list[Tensor | None],
    formats: list[int],
) -> Tensor:  # fmt: skip
    return _multiply_heads(x, width, first, transposed, *put_together(firsts, others, formats))


@_multiply_heads_op.register_fake
def _(x: Tensor, width: int, *others: object) -> Tensor:
    return x.new_empty((*x.shape[:3], width))


def norm_refusal(call: NormCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the norm with its neighbours"
    return native.refusal(call[:2]) or ("the input is empty" if call.input.numel() == 0 else None)


def normalize(call: NormCall) -> Tensor:
    x, weight = call.input.contiguous(), call.weight.contiguous()
    output, depth = x.new_empty(x.shape), x.shape[-1]
    native.run(native.kernels.normalize(
        dtype=DTYPES[x.dtype], input=x.data_ptr(), rows=x.numel() // depth, depth=depth,
        weight_dtype=DTYPES[weight.dtype], weight=weight.data_ptr(), epsilon=call.epsilon,
        output=output.data_ptr(), threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


def balancing_refusal(call: SinkhornCall) -> str | None:
    return "the compiler fuses it by itself" if torch.compiler.is_compiling() else native.refusal(call[:1])


def balance(call: SinkhornCall) -> Tensor:
    logits = call.logits.float().contiguous()
    output, (batch, tokens, size, _) = torch.empty_like(logits), logits.shape
    native.run(native.kernels.balance(
        logits=logits.data_ptr(), output=output.data_ptr(), matrices=batch * tokens, size=size,
        rounds=call.rounds, epsilon=call.epsilon,
    ))  # fmt: skip
    return output
