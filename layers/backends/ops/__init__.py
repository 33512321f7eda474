"""What a module asks of a backend: one checked, self-contained record per operation.

The first field of each call is a tensor on the device that the work runs on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from layers.backends.ops.attention import NOWHERE, AttentionCall, Kept, Keys, Paging, StoreCall
from layers.backends.ops.linear import (
    HeadMatrices,
    HeadProductCall,
    LinearCall,
    MoECall,
    NormCall,
    RoutingCall,
    SinkhornCall,
)
from layers.backends.ops.recurrence import ConvolutionCall, DeltaRuleCall
from layers.backends.ops.rotary import FAR_POSITION, RotaryCall
from layers.backends.ops.sparse_attention import Distant, IndexerCall, SparseAttentionCall
from layers.backends.ops.token_history import History, Places

__all__ = [
    "FAR_POSITION",
    "NOWHERE",
    "AttentionCall",
    "Call",
    "ConvolutionCall",
    "DeltaRuleCall",
    "Distant",
    "HeadMatrices",
    "HeadProductCall",
    "History",
    "IndexerCall",
    "Kept",
    "Keys",
    "LinearCall",
    "MoECall",
    "NormCall",
    "Operator",
    "Operators",
    "Paging",
    "Places",
    "RotaryCall",
    "RoutingCall",
    "SinkhornCall",
    "SparseAttentionCall",
    "StoreCall",
]  # fmt: skip


class Operator(NamedTuple):
    """One way to run a call. `refusal` gives the reason why it cannot, or None if it can."""

    name: str
    refusal: Callable[[Any], str | None]
    run: Callable[[Any], Any]


Call = tuple[Any, ...]
Operators = dict[type, tuple[Operator, ...]]
