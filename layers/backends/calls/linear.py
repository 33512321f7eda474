"""The calls of the norm and of the linear layers."""

from typing import NamedTuple

from torch import Tensor


class Normalization(NamedTuple):
    """RMS norm over the last axis, in the input's dtype."""

    input: Tensor
    weight: Tensor
    epsilon: float


class Projection(NamedTuple):
    """Applies several linear layers to one input; gives a list of outputs in the input's dtype.

    With `norm_weight` the input is RMS-normalized first. `gated` makes one output of two,
    `silu(first) * second`. `residual` is added to the only output.
    """

    input: Tensor
    weights: list[Tensor]
    biases: list[Tensor | None]
    norm_weight: Tensor | None = None
    epsilon: float = 0.0
    gated: bool = False
    residual: Tensor | None = None
