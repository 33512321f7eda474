"""Linear layers whose weights may be stored in 16 bits under float32 activations."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from layers import backends
from layers.backends.calls import Projection
from layers.fusion import is_plain, transparent


@transparent
class Linear(nn.Linear):
    """`nn.Linear` whose output has the input's dtype, whatever the weight's."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, backend: str | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend

    def forward(self, input: Tensor) -> Tensor:
        return backends.run(checked_projection(input, (self,)), self.backend)[0]


def checked_projection(x: Tensor, linears: Sequence[nn.Module], gated: bool = False) -> Projection:
    """Shapes are taken from the tensors, which users may have replaced, and not from `in_features`."""
    weights: list[Tensor] = [linear.weight for linear in linears]  # type: ignore[misc]
    biases: list[Tensor | None] = [linear.bias for linear in linears]  # type: ignore[misc]
    for weight, bias in zip(weights, biases, strict=True):
        width, depth = weight.shape
        if depth != x.shape[-1] or (bias is not None and bias.shape != (width,)):
            raise ValueError(
                f"a weight of {[width, depth]} with a bias of {bias if bias is None else list(bias.shape)} "
                f"does not fit an input of shape {list(x.shape)}"
            )
    if gated and weights[0].shape != weights[1].shape:
        raise ValueError(f"gate and up must match, got {list(weights[0].shape)} and {list(weights[1].shape)}")
    return Projection(x, weights, biases, gated)


def project(x: Tensor, *linears: Linear, gated: bool = False) -> list[Tensor]:
    """`[linear(x) for linear in linears]`, in one kernel unless one of them is hooked, swapped or patched.

    `gated` makes one output of two, `silu(first) * second`.
    """
    for linear in linears:
        if not is_plain(linear, Linear):
            outputs = [linear(x) for linear in linears]
            return [F.silu(outputs[0]) * outputs[1]] if gated else outputs
    return backends.run(checked_projection(x, linears, gated), linears[0].backend)


@transparent
class GatedMLP(nn.Module):
    """`down(silu(gate(x)) * up(x))`."""

    def __init__(
        self, hidden_size: int, inner_size: int, bias: bool = False, backend: str | None = None
    ) -> None:
        super().__init__()
        self.gate_proj = Linear(hidden_size, inner_size, bias, backend)
        self.up_proj = Linear(hidden_size, inner_size, bias, backend)
        self.down_proj = Linear(inner_size, hidden_size, bias, backend)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(*project(x, self.gate_proj, self.up_proj, gated=True))
