"""The native linear layer and RMS norm. Weights are read as stored and widened in registers."""

import torch
from torch import Tensor

from layers.backends.calls import Normalization, Projection
from layers.backends.cpu import native
from layers.backends.cpu.native import DTYPES, address

_FEW_ROWS = 16  # up to here a product is bound by reading the weights
_HAS_BFLOAT16_UNITS = any(torch.cpu.get_capabilities().get(name) for name in ("amx_bf16", "avx512_bf16"))


def refusal(call: Projection) -> str | None:
    x, weights, biases, norm_weight, _, _, residual = call
    if reason := native.refusal((x, norm_weight, residual, *weights, *biases)):
        return reason
    if torch.is_autocast_enabled("cpu"):
        return "autocast chooses the dtype"
    if x.numel() == 0:
        return "the input is empty"
    dtype = weights[0].dtype
    if _HAS_BFLOAT16_UNITS and x.dtype == dtype == torch.bfloat16 and x.numel() > _FEW_ROWS * x.shape[-1]:
        return "PyTorch's product is faster on this processor's bfloat16 units"
    for weight, bias in zip(weights, biases, strict=True):
        if weight.dtype != dtype or not weight.is_contiguous():
            return "the weights must be contiguous and of one dtype"
        if bias is not None and (bias.dtype != dtype or not bias.is_contiguous()):
            return "each bias must be contiguous and of its weight's dtype"
    if residual is not None and residual.dtype != x.dtype:
        return "the residual has another dtype than the input"
    return None


def project(call: Projection) -> list[Tensor]:
    return (_project_op if torch.compiler.is_compiling() else _project)(*call)


def _project(
    x: Tensor,
    weights: list[Tensor],
    biases: list[Tensor | None],
    norm_weight: Tensor | None,
    epsilon: float,
    gated: bool,
    residual: Tensor | None,
) -> list[Tensor]:
    x = x.contiguous()
    norm_weight = None if norm_weight is None else norm_weight.contiguous()
    residual = None if residual is None else residual.contiguous()
    *tokens, depth = x.shape
    outputs: list[Tensor] = []
    parts: list[int | None] = []
    for weight, bias in zip(weights, biases, strict=True):
        width = weight.shape[0]
        if not (gated and outputs):
            outputs.append(x.new_empty((*tokens, width)))
        parts += weight.data_ptr(), address(bias), outputs[-1].data_ptr(), width
    native.launch(
        native.kernels.project, *_rows(x, depth, norm_weight, epsilon), DTYPES[weights[0].dtype],
        gated, address(residual), torch.get_num_threads(), *parts,
    )  # fmt: skip
    return outputs


_project_op = torch.library.custom_op("ropewalk::project_cpu", _project, mutates_args=())


@_project_op.register_fake
def _(*fields: object) -> list[Tensor]:
    call = Projection(*fields)  # type: ignore[arg-type]
    weights = call.weights[:1] if call.gated else call.weights
    return [call.input.new_empty((*call.input.shape[:-1], weight.shape[0])) for weight in weights]


def _rows(x: Tensor, width: int, norm_weight: Tensor | None, epsilon: float) -> tuple[float | None, ...]:
    norm = (0, None) if norm_weight is None else (DTYPES[norm_weight.dtype], norm_weight.data_ptr())
    return DTYPES[x.dtype], x.data_ptr(), x.numel() // width, width, *norm, epsilon


def norm_refusal(call: Normalization) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the norm with its neighbours"
    return native.refusal(call[:2]) or ("the input is empty" if call.input.numel() == 0 else None)


def normalize(call: Normalization) -> Tensor:
    x, weight = call.input.contiguous(), call.weight.contiguous()
    output = x.new_empty(x.shape)
    native.launch(
        native.kernels.normalize,
        *_rows(x, x.shape[-1], weight, call.epsilon),
        output.data_ptr(),
        torch.get_num_threads(),
    )
    return output
