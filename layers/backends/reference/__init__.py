"""Plain PyTorch for every operation: any device, dtype and option, with gradients."""

from collections.abc import Callable
from typing import Any

from layers.backends import calls
from layers.backends.reference import attention, experts, linear, pages, recurrence, rotary, selection
from layers.tracing import abandon_recording

_FUNCTIONS: dict[type, Callable[[Any], Any]] = {
    calls.Rotation: rotary.rotate,
    calls.Attention: attention.attend,
    calls.Store: pages.store,
    calls.Normalization: linear.normalize,
    calls.Projection: linear.project,
    calls.HeadProduct: linear.multiply_heads,
    calls.Balancing: linear.balance,
    calls.Routing: experts.route,
    calls.Mixture: experts.mix,
    calls.Convolution: recurrence.convolve,
    calls.Recurrence: recurrence.recur,
    calls.Selection: selection.select,
    calls.SelectedAttention: selection.attend,
}


def _accept(call: calls.Call) -> None:
    abandon_recording()  # it reads values as it goes, and a recording would keep all of its copies


OPERATORS: calls.Operators = {
    kind: (calls.Operator("reference", _accept, function),) for kind, function in _FUNCTIONS.items()
}
