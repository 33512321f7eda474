"""What a module asks of a backend: one checked, self-contained record per operation.

The first field of each call is a tensor on the device that the work runs on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from layers.backends.calls.attention import Attention, Kept, Keys, Store
from layers.backends.calls.linear import Normalization, Projection
from layers.backends.calls.rotation import FAR_POSITION, Rotation
from layers.tracing import needs_gradient

__all__ = [
    "FAR_POSITION", "Attention", "Call", "Kept", "Keys", "Normalization", "Operator", "Operators",
    "Projection", "Rotation", "Store", "needs_gradient",
]  # fmt: skip


class Operator(NamedTuple):
    """One way to run a call. `refusal` gives the reason why it cannot, or None if it can."""

    name: str
    refusal: Callable[[Any], str | None]
    run: Callable[[Any], Any]


Call = Rotation | Attention | Store | Normalization | Projection
Operators = dict[type, tuple[Operator, ...]]
