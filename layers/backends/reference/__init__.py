"""Plain PyTorch for every operation: any device, dtype and option, with gradients."""

from collections.abc import Callable
from typing import Any

from layers._support.torch_state import abandon_recording
from layers.backends import ops
from layers.backends.reference import attention, linear, moe, pages, recurrence, rotary, sparse_attention

_FUNCTIONS: dict[type, Callable[[Any], Any]] = {
    ops.Rotation: rotary.rotate,
    ops.Attention: attention.attend,
    ops.Store: pages.store,
    ops.Normalization: linear.normalize,
    ops.Projection: linear.project,
    ops.HeadProduct: linear.multiply_heads,
    ops.Balancing: linear.balance,
    ops.Routing: moe.route,
    ops.Mixture: moe.mix,
    ops.Convolution: recurrence.convolve,
    ops.Recurrence: recurrence.recur,
    ops.Selection: sparse_attention.select,
    ops.SelectedAttention: sparse_attention.attend,
}


def _accept(call: ops.Call) -> None:
    abandon_recording()  # it reads values as it goes, and a recording would keep all of its copies


OPERATORS: ops.Operators = {
    kind: (ops.Operator("reference", _accept, function),) for kind, function in _FUNCTIONS.items()
}
