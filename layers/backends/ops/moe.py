"""A mixture of experts makes these calls. Any matrix of weights may be a `QuantizedTensor`."""

from typing import NamedTuple

from torch import Tensor


class RoutingCall(NamedTuple):
    """Choose experts from float32 `logits`, `[T, E]`. Return weights and indices, each `[T, top_k]`.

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


class MoECall(NamedTuple):
    """Sum each token's `chosen` experts, times its `weights`. Tokens are `[T, hidden]`.

    `matrices` holds the gate, up and down weight of each of `numbers` in order, all of one size. An expert
    that is not among them adds nothing. A `limit` caps what the gate gives from above, and what the up
    weight gives on both sides.
    """

    tokens: Tensor
    weights: Tensor
    chosen: Tensor
    numbers: list[int]
    matrices: list[Tensor]
    limit: float | None = None
