"""A module asks a backend for each operation with one checked, self-contained record.

The first field of each call is a tensor on the device that the work runs on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from layers.backends.ops.attention import NOWHERE, AttentionCall, Kept, Keys, Paging, SplitLatents, StoreCall
from layers.backends.ops.linear import (
    ActivationCall,
    HeadMatrices,
    HeadProductCall,
    LinearCall,
    NormCall,
    SinkhornCall,
)
from layers.backends.ops.moe import MoECall, RoutingCall
from layers.backends.ops.recurrence import ConvolutionCall, DeltaRuleCall, PlainDeltaRuleCall
from layers.backends.ops.rotary import FAR_POSITION, RotaryCall
from layers.backends.ops.sparse_attention import Distant, IndexerCall, SparseAttentionCall
from layers.backends.ops.token_history import History, Places

__all__ = [
    "FAR_POSITION",
    "NOWHERE",
    "ActivationCall",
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
    "PlainDeltaRuleCall",
    "RotaryCall",
    "RoutingCall",
    "SinkhornCall",
    "SparseAttentionCall",
    "SplitLatents",
    "StoreCall",
]


class Operator(NamedTuple):
    """An operator is one way to run a call. `refusal` says why it cannot, or returns None if it can."""

    name: str
    refusal: Callable[[Any], str | None]
    run: Callable[[Any], Any]


Call = tuple[Any, ...]
Operators = dict[type, tuple[Operator, ...]]
