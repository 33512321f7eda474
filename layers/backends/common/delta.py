"""These functions prepare the operands of the delta rule."""

from torch import Tensor

_LENGTH_EPSILON = 1e-6  # under the root of a query's or a key's length
# This leaves 1e-26 of the state, and keeps the sum over a chunk of 64 small enough for float32.
_LEAST_LOG_DECAY = -60.0


def of_unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + _LENGTH_EPSILON).rsqrt()


def finite(log_decay: Tensor) -> Tensor:
    """The vendors' kernels subtract running sums of it, which minus infinity would turn into NaN."""
    return log_decay.clamp(min=_LEAST_LOG_DECAY)
