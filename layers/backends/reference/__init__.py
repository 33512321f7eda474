"""The reference runs every operation in plain PyTorch: any device, dtype and option, with gradients."""

from collections.abc import Callable
from typing import Any

from layers._support.torch_state import abandon_recording
from layers.backends import ops
from layers.backends.reference import attention, linear, moe, pages, recurrence, rotary, sparse_attention

_FUNCTIONS: dict[type, Callable[[Any], Any]] = {
    ops.RotaryCall: rotary.rotate,
    ops.AttentionCall: attention.attend,
    ops.StoreCall: pages.store,
    ops.NormCall: linear.normalize,
    ops.ActivationCall: linear.activate,
    ops.LinearCall: linear.project,
    ops.HeadProductCall: linear.multiply_heads,
    ops.SinkhornCall: linear.balance,
    ops.RoutingCall: moe.route,
    ops.MoECall: moe.mix,
    ops.ConvolutionCall: recurrence.convolve,
    ops.DeltaRuleCall: recurrence.recur,
    ops.PlainDeltaRuleCall: recurrence.recur_plain,
    ops.IndexerCall: sparse_attention.select,
    ops.SparseAttentionCall: sparse_attention.attend,
}


def _accept(call: ops.Call) -> None:
    abandon_recording()  # it reads values as it goes, and a recording would keep all of its copies


OPERATORS: ops.Operators = {
    call_type: (ops.Operator("reference", _accept, function),) for call_type, function in _FUNCTIONS.items()
}
