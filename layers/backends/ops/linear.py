"""Norms, activations, linear layers and the mixing of residual streams make these calls.

Outputs have the input's dtype. Any matrix of weights may be a `QuantizedTensor`.
"""

from typing import Literal, NamedTuple

from torch import Tensor


class NormCall(NamedTuple):
    """Apply an RMS norm over the last axis."""

    input: Tensor
    weight: Tensor
    epsilon: float


class ActivationCall(NamedTuple):
    """Apply the function of this name in `torch.nn.functional` to each value."""

    input: Tensor
    function: Literal["sigmoid", "silu", "softplus"]


class LinearCall(NamedTuple):
    """Apply several linear layers to one input, and return a list of outputs.

    `gated` makes one output of two, `silu(first) * second`.
    """

    input: Tensor
    weights: list[Tensor]
    biases: list[Tensor | None]
    gated: bool = False


class HeadMatrices(NamedTuple):
    """Each head has an equal share of the rows of `weight`. Its matrix is `rows` of them, from `first`."""

    weight: Tensor
    first: int
    rows: int
    transposed: bool  # as a linear layer uses its weight


class HeadProductCall(NamedTuple):
    """Multiply each head of `input`, `[B, S, N, K]`, by its own matrix."""

    input: Tensor
    matrices: HeadMatrices


class SinkhornCall(NamedTuple):
    """Make float32 `logits`, `[B, S, N, N]`, nearly doubly stochastic, by `rounds` of Sinkhorn's iteration.

    A round normalizes the rows and then the columns. For the rows, the first takes a softmax.
    """

    logits: Tensor
    rounds: int
    epsilon: float  # added to the softmax, and to every sum
