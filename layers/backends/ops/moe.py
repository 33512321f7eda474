"""A mixture of experts makes these calls. Any matrix of weights may be a `QuantizedTensor`."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

_Result = TypeVar("_Result")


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
    derived: dict[Hashable, Any] | None = None  # the same dict, for as long as no matrix is moved or replaced

    def once(self, name: Hashable, make: Callable[[], _Result]) -> _Result:
        """Return `make()`, which may depend on `numbers` and on where the matrices lie, but not on values."""
        if self.derived is None:
            return make()
        if name not in self.derived:
            self.derived[name] = make()
        return self.derived[name]
