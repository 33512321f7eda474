"""Linear layers whose weights may be quantized, or stored in 16 bits under float32 activations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import backends
from layers._support.fast_path import is_plain, replay_safe
from layers._support.torch_state import without_autocast
from layers.backends.ops import HeadMatrices, HeadProductCall, LinearCall
from layers.settings import Configured


@replay_safe
class Linear(Configured, nn.Linear):
    """Works like `nn.Linear`, but its output has the input's dtype, whatever the weight's."""

    _fixed = ("out_features", "in_features")

    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, backend: str | None = None
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.backend = backend

    def reset_parameters(self) -> None:
        """A draw on the meta device sets nothing, and would slow the build of thousands of experts."""
        if not self.weight.is_meta:
            super().reset_parameters()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Every assignment of a parameter comes here. The two sizes follow the weight."""
        super().register_parameter(name, param)
        if name == "weight" and param is not None and param.dim() == 2:
            vars(self).update(zip(self._fixed, param.shape, strict=True))

    def forward(self, input: Tensor) -> Tensor:
        return backends.run(checked_projection(input, (self,)), self.backend)[0]


def checked_projection(x: Tensor, linears: Sequence[Any], gated: bool = False) -> LinearCall:
    """Shapes are taken from the tensors, which users may have replaced, and not from `in_features`."""
    weights: list[Tensor] = [linear.weight for linear in linears]
    biases: list[Tensor | None] = [linear.bias for linear in linears]
    for weight, bias in zip(weights, biases, strict=True):
        width, depth = weight.shape
        if x.shape[-1:] != (depth,) or (bias is not None and bias.shape != (width,)):
            raise ValueError(
                f"a weight of {[width, depth]} with a bias of {bias if bias is None else list(bias.shape)} "
                f"does not fit an input of shape {list(x.shape)}"
            )
    if gated and weights[0].shape != weights[1].shape:
        raise ValueError(f"gate and up must match, got {list(weights[0].shape)} and {list(weights[1].shape)}")
    return LinearCall(x, weights, biases, gated)


class _Bare(NamedTuple):
    weight: Tensor
    bias: None = None


def project_in_float32(x: Tensor, weight: Tensor, backend: str | None) -> Tensor:
    """Project to the few values that steer a token, which rounding would send elsewhere."""
    with without_autocast(x):
        return backends.run(checked_projection(x.float(), (_Bare(weight),)), backend)[0]


def project(x: Tensor, *linears: Linear, gated: bool = False) -> list[Tensor]:
    """Apply each of `linears` to `x`, in one kernel unless one of them is hooked, swapped or patched.

    `gated` makes one output of two, `silu(first) * second`.
    """
    for linear in linears:
        if not is_plain(linear, Linear):
            outputs = [linear(x) for linear in linears]
            return [F.silu(outputs[0]) * outputs[1]] if gated else outputs
    return backends.run(checked_projection(x, linears, gated), linears[0].backend)


def reset_like_linear(weight: Tensor) -> None:
    """Draw `weight` as `nn.Linear` and `nn.Conv1d` draw theirs."""
    bound = weight.shape[1:].numel() ** -0.5
    nn.init.uniform_(weight, -bound, bound)


@replay_safe
class GroupedLinear(Configured):
    """Takes each group of `[B, S, groups, in_features]` through its own rows of `weight`."""

    def __init__(self, groups: int, in_features: int, out_features: int, backend: str | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(groups * out_features, in_features))
        self.backend = backend
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_linear(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        (rows, depth), groups = self.weight.shape, x.shape[-2]
        if x.dim() != 4 or depth != x.shape[3] or rows % groups:
            raise ValueError(f"a weight of {[rows, depth]} does not fit an input of shape {list(x.shape)}")
        return backends.run(
            HeadProductCall(x, HeadMatrices(self.weight, 0, rows // groups, True)), self.backend
        )
