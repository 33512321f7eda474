"""Linear layers whose weights may be stored in 16 bits under float32 activations, and their fusions."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from layers import backends
from layers.backends.calls import Projection
from layers.fusion import is_plain
from layers.norm import RMSNorm


class Linear(nn.Linear):
    """`nn.Linear` whose output has the input's dtype, whatever the weight's."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, backend: str | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        return backends.run(checked_projection(input, (self,)), self.backend)[0]


def checked_projection(
    x: Tensor,
    linears: Sequence[nn.Module],
    norm: RMSNorm | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Projection:
    """Shapes are taken from the tensors, which users may have replaced, and not from `in_features`."""
    shape = x.shape
    weights: list[Tensor] = [linear.weight for linear in linears]  # type: ignore[misc]
    biases: list[Tensor | None] = [linear.bias for linear in linears]  # type: ignore[misc]
    for weight, bias in zip(weights, biases, strict=True):
        width, depth = weight.shape
        if depth != shape[-1] or (bias is not None and bias.shape != (width,)):
            raise ValueError(
                f"a weight of {[width, depth]} with a bias of {bias if bias is None else list(bias.shape)} "
                f"does not fit an input of shape {list(shape)}"
            )
    if gated and weights[0].shape != weights[1].shape:
        raise ValueError(f"gate and up must match, got {list(weights[0].shape)} and {list(weights[1].shape)}")
    if residual is not None and residual.shape != (*shape[:-1], width):
        raise ValueError(f"the residual must be {[*shape[:-1], width]}, got {list(residual.shape)}")
    if norm is None:
        return Projection(x, weights, biases, None, 0.0, gated, residual)
    return Projection(x, weights, biases, norm.weight_for(x), norm.eps, gated, residual)


def project(
    x: Tensor,
    *linears: Linear,
    norm: RMSNorm | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """`[linear(norm(x)) for linear in linears]`, in one kernel unless a module is hooked or swapped.

    `gated` makes one output of two, `silu(first) * second`. `residual` is added to the only output.
    """
    if norm is not None and not is_plain(norm, RMSNorm):
        x, norm = norm(x), None
    for linear in linears:
        if not is_plain(linear, Linear):
            break
    else:
        return backends.run(checked_projection(x, linears, norm, gated, residual), linears[0].backend)
    x = x if norm is None else norm(x)
    outputs = [linear(x) for linear in linears]
    if gated:
        outputs = [F.silu(outputs[0]) * outputs[1]]
    return outputs if residual is None else [residual + outputs[0]]


class GatedMLP(nn.Module):
    """`residual + down(silu(gate(norm(x))) * up(norm(x)))`, where the norm and the residual are optional."""

    def __init__(
        self, hidden_size: int, inner_size: int, bias: bool = False, backend: str | None = None
    ) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden_size, inner_size, bias, backend)
        self.up_proj = Linear(hidden_size, inner_size, bias, backend)
        self.down_proj = Linear(inner_size, hidden_size, bias, backend)

    def forward(self, x: Tensor, *, norm: RMSNorm | None = None, residual: Tensor | None = None) -> Tensor:
        (inner,) = project(x, self.gate_proj, self.up_proj, norm=norm, gated=True)
        return project(inner, self.down_proj, residual=residual)[0]
