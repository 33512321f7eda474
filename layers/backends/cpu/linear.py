"""The native linear layers and RMS norm. Weights are read as stored and widened in registers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layers.backends.calls import Balancing, HeadProduct, Normalization, Projection
from layers.backends.cpu import native
from layers.backends.cpu.native import DTYPES, address, adjacent_channels, strided

_FEW_ROWS = 16  # up to here a product is bound by reading the weights
_HAS_BFLOAT16_UNITS = torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()


def product_refusal(x: Tensor, weights: Sequence[Tensor], rows: int) -> str | None:
    """The conditions of every kernel that multiplies about this many `rows` of `x` by each weight."""
    if reason := native.refusal((x, *weights)):
        return reason
    if torch.is_autocast_enabled("cpu"):
        return "autocast chooses the dtype"
    if x.numel() == 0:
        return "the input is empty"
    dtype = weights[0].dtype
    if _HAS_BFLOAT16_UNITS and x.dtype == dtype == torch.bfloat16 and rows > _FEW_ROWS:
        return "PyTorch's product is faster on this processor's bfloat16 units"
    for weight in weights:
        if weight.dtype != dtype or not weight.is_contiguous():
            return "the weights must be contiguous and of one dtype"
    return None


def refusal(call: Projection) -> str | None:
    x, weights, biases, _ = call
    for bias in biases:
        if bias is not None and (bias.dtype != weights[0].dtype or not bias.is_contiguous()):
            return "each bias must be contiguous and of its weight's dtype"
    return product_refusal(x, weights, x.numel() // max(1, x.shape[-1])) or native.refusal(biases)


def project(call: Projection) -> list[Tensor]:
    return (_project_op if torch.compiler.is_compiling() else _project)(*call)


def _project(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], gated: bool) -> list[Tensor]:
    x = x.contiguous()
    *tokens, depth = x.shape
    widths = [weight.shape[0] for weight in weights]
    outputs = [x.new_empty((*tokens, width)) for width in (widths[:1] if gated else widths)]
    native.run(native.kernels.project(
        dtype=DTYPES[x.dtype], input=x.data_ptr(), rows=x.numel() // depth, depth=depth,
        weight_dtype=DTYPES[weights[0].dtype], weights=list(map(Tensor.data_ptr, weights)),
        biases=list(map(address, biases)), outputs=list(map(Tensor.data_ptr, outputs)) * (2 if gated else 1),
        widths=widths, gated=gated, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return outputs


_project_op = torch.library.custom_op("ropewalk::project_cpu", _project, mutates_args=())


@_project_op.register_fake
def _(x: Tensor, weights: list[Tensor], biases: list[Tensor | None], gated: bool) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], weight.shape[0])) for weight in (weights[:1] if gated else weights)]


def heads_refusal(call: HeadProduct) -> str | None:
    if 1 not in call.weight.stride()[1:]:
        return "the rows or the columns of each matrix must be contiguous"
    return native.refusal(call) or (
        "autocast chooses the dtype" if torch.is_autocast_enabled("cpu") else None
    )


def multiply_heads(call: HeadProduct) -> Tensor:
    return (_multiply_heads_op if torch.compiler.is_compiling() else _multiply_heads)(*call)


def _multiply_heads(x: Tensor, weight: Tensor) -> Tensor:
    (heads, depth, width), transposed = weight.shape, weight.stride(2) != 1
    output = x.new_empty((*x.shape[:3], width))
    tokens = adjacent_channels(x.flatten(0, 1)[None])
    native.run(native.kernels.multiply_heads(
        dtype=DTYPES[x.dtype], weight_dtype=DTYPES[weight.dtype], input=strided(tokens),
        weight=(weight.data_ptr(), (0, weight.stride(2 if transposed else 1), weight.stride(0))),
        output=output.data_ptr(), tokens=tokens.shape[1], heads=heads, depth=depth, width=width,
        transposed=transposed, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


_multiply_heads_op = torch.library.custom_op("ropewalk::multiply_heads_cpu", _multiply_heads, mutates_args=())


@_multiply_heads_op.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:3], weight.shape[2]))


def norm_refusal(call: Normalization) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the norm with its neighbours"
    return native.refusal(call[:2]) or ("the input is empty" if call.input.numel() == 0 else None)


def normalize(call: Normalization) -> Tensor:
    x, weight = call.input.contiguous(), call.weight.contiguous()
    output, depth = x.new_empty(x.shape), x.shape[-1]
    native.run(native.kernels.normalize(
        dtype=DTYPES[x.dtype], input=x.data_ptr(), rows=x.numel() // depth, depth=depth,
        weight_dtype=DTYPES[weight.dtype], weight=weight.data_ptr(), epsilon=call.epsilon,
        output=output.data_ptr(), threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


def balancing_refusal(call: Balancing) -> str | None:
    return "the compiler fuses it by itself" if torch.compiler.is_compiling() else native.refusal(call[:1])


def balance(call: Balancing) -> Tensor:
    logits = call.logits.float().contiguous()
    output, (batch, tokens, size, _) = torch.empty_like(logits), logits.shape
    native.run(native.kernels.balance(
        logits=logits.data_ptr(), output=output.data_ptr(), matrices=batch * tokens, size=size,
        rounds=call.rounds, epsilon=call.epsilon,
    ))  # fmt: skip
    return output
