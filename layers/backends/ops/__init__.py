"""What a module asks of a backend: one checked, self-contained record per operation.

The first field of each call is a tensor on the device that the work runs on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from layers.backends.ops.attention import NOWHERE, Attention, Kept, Keys, Paging, Store
from layers.backends.ops.linear import (
    Balancing,
    HeadMatrices,
    HeadProduct,
    Mixture,
    Normalization,
    Projection,
    Routing,
)
from layers.backends.ops.recurrence import Convolution, Recurrence
from layers.backends.ops.rotary import FAR_POSITION, Rotation
from layers.backends.ops.sparse_attention import Distant, SelectedAttention, Selection
from layers.backends.ops.token_history import History, Places

__all__ = [
    "FAR_POSITION", "NOWHERE", "Attention", "Balancing", "Call", "Convolution", "Distant", "HeadMatrices",
    "HeadProduct", "History", "Kept", "Keys", "Mixture", "Normalization", "Operator", "Operators", "Paging",
    "Places", "Projection", "Recurrence", "Rotation", "Routing", "SelectedAttention", "Selection", "Store",
]  # fmt: skip


class Operator(NamedTuple):
    """One way to run a call. `refusal` gives the reason why it cannot, or None if it can."""

    name: str
    refusal: Callable[[Any], str | None]
    run: Callable[[Any], Any]


Call = tuple[Any, ...]
Operators = dict[type, tuple[Operator, ...]]
