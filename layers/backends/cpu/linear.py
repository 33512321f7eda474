"""These kernels run linear layers, the RMS norm and Sinkhorn's iteration. They read weights as stored."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.activation import activate
from layers.backends.cpu.native import FLOATS, kernels
from layers.backends.ops import ActivationCall, HeadProductCall, LinearCall, NormCall, SinkhornCall
from layers.quantization.tensor import QuantizedTensor, is_reordered, put_together, taken_apart

FEW_ROWS = 16  # Up to here a product is bound by reading the weights, and a row has the same bits as alone.
HAS_BFLOAT16_UNITS = native.LOAD_ERROR is None and kernels.has_bfloat16_units()
_SCALE_DTYPES = FLOATS | {torch.uint8}


def may_round_floats() -> bool:
    """Say whether `torch.set_float32_matmul_precision` allows TF32's error, which exceeds that of int16.

    Its own getter raises an error once a program has set the precision of a single backend.
    """
    return torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16")  # type: ignore[attr-defined]


def product_refusal(x: Tensor, weights: Sequence[Tensor | None], rows: int) -> str | None:
    """Say why no kernel can multiply about this many `rows` of `x` by each weight."""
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
    if HAS_BFLOAT16_UNITS and rows > FEW_ROWS and x.dtype == torch.bfloat16:  # noqa: SIM102
        if all(weight is None or weight.dtype == x.dtype for weight in weights):
            return "PyTorch's product is faster on this processor's bfloat16 units"
    for weight in plain:
        if not weight.is_contiguous():
            return "the weights must be contiguous"
    return None


def as_argument(weight: Tensor) -> Tensor | tuple[Any, ...]:
    """Return a weight as the kernels take it: a plain one as it is, and a quantized one as its parts."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    weight.check()
    return weight.code, weight.codes, weight.scales, weight.zeros, weight.block_rows, weight.group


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
    return [activate(ActivationCall(outputs[0], "silu")) * outputs[1]] if gated else outputs


def _in_order(x: Tensor, weight: Any) -> Tensor:
    """Put the input's channels in the order of the weight's codes."""
    return F.pad(x, (0, 1)).index_select(-1, weight.order) if is_reordered(weight) else x


def _launch(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], gated: bool) -> list[Tensor]:
    x = x.contiguous()
    tokens = x.shape[:-1]
    outputs = [x.new_empty((*tokens, weight.shape[0])) for weight in (weights[:1] if gated else weights)]
    native.run(kernels.project(
        input=x, gated=gated, weights=list(map(as_argument, weights)), biases=list(biases), outputs=outputs,
        round_floats=may_round_floats(), threads=torch.get_num_threads(),
    ))  # fmt: skip
    return outputs


@torch.library.custom_op("ropewalk::project_cpu", mutates_args=())
def _project_op(
    x: Tensor, data: list[Tensor], extras: list[Tensor | None], formats: list[int],
    biases: list[Tensor | None], gated: bool,
) -> list[Tensor]:  # fmt: skip
    return _project(x, put_together(data, extras, formats), biases, gated)


@_project_op.register_fake
def _(x: Tensor, data: list[Tensor], extras: Any, formats: Any, biases: Any, gated: bool) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight in (data[:1] if gated else data)]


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
    tokens = kernels.adjacent_channels(x.flatten(0, 1)[None])
    native.run(kernels.multiply_heads(
        input=tokens, width=width, transposed=transposed, weight=as_argument(weight), first=first,
        output=output, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output if order is None or transposed else output.index_select(3, order.argsort()[:columns])


@torch.library.custom_op("ropewalk::multiply_heads_cpu", mutates_args=())
def _multiply_heads_op(
    x: Tensor, width: int, first: int, transposed: bool, data: list[Tensor], extras: list[Tensor | None],
    formats: list[int],
) -> Tensor:  # fmt: skip
    return _multiply_heads(x, width, first, transposed, *put_together(data, extras, formats))


@_multiply_heads_op.register_fake
def _(x: Tensor, width: int, *others: object) -> Tensor:
    return x.new_empty((*x.shape[:3], width))


def norm_refusal(call: NormCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the norm with its neighbours"
    return native.refusal(call[:2]) or ("the input is empty" if call.input.numel() == 0 else None)


def normalize(call: NormCall) -> Tensor:
    x, weight = call.input.contiguous(), call.weight.contiguous()
    output = x.new_empty(x.shape)
    native.run(kernels.normalize(
        input=x, weight=weight, epsilon=call.epsilon, output=output, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


def sinkhorn_refusal(call: SinkhornCall) -> str | None:
    return "the compiler fuses it by itself" if torch.compiler.is_compiling() else native.refusal(call[:1])


def sinkhorn(call: SinkhornCall) -> Tensor:
    logits = call.logits.float().contiguous()
    output = torch.empty_like(logits)
    native.run(kernels.sinkhorn(logits=logits, output=output, rounds=call.rounds, epsilon=call.epsilon))
    return output
