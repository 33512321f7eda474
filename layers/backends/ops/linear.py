"""The calls of the norm, the linear layers and the mixing of experts and streams.

Outputs have the input's dtype. Any matrix of weights may be a `QuantizedTensor`.
"""

from typing import NamedTuple

from torch import Tensor


class NormCall(NamedTuple):
    """RMS norm over the last axis."""

    input: Tensor
    weight: Tensor
    epsilon: float


class LinearCall(NamedTuple):
    """Applies several linear layers to one input; gives a list of outputs.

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
    """Multiplies each head of `input`, `[B, S, N, K]`, by its own matrix."""

    input: Tensor
    matrices: HeadMatrices


class RoutingCall(NamedTuple):
    """From float32 `logits`, `[T, E]`, gives the weights and the numbers of the chosen, each `[T, top_k]`.

    Scores are a softmax. With `bias` they are sigmoids, and it shifts the choice but never the weights.
    Only the experts of the best `top_groups` are eligible.
    """

    logits: Tensor
    bias: Tensor | None
    top_k: int
    groups: int
    top_groups: int
    normalize: bool
    scale: float


class SinkhornCall(NamedTuple):
    """Makes float32 `logits`, `[B, S, N, N]`, nearly doubly stochastic, by `rounds` of Sinkhorn's iteration.

    A round normalizes the rows and then the columns. For the rows, the first takes a softmax.
    """

    logits: Tensor
    rounds: int
    epsilon: float  # added to the softmax, and to every sum


class MoECall(NamedTuple):
    """The sum of each token's `chosen` experts, times its `weights`. Tokens are `[T, hidden]`.

    `matrices` holds the gate, up and down weight of each of `numbers` in turn, all of one size. An expert
    that is not among them adds nothing. A `limit` caps what the gate gives from above, and what the up
    weight gives on both sides.
    """

    tokens: Tensor
    weights: Tensor
    chosen: Tensor
    numbers: list[int]
    matrices: list[Tensor]
    limit: float | None = None
