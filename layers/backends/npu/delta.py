"""Ascend prefills the gated delta rule in one operator, which computes in bfloat16.

It rounds the state once for each chunk, which costs up to three times as much as rounding the output. The
operator for decode steps is left out: it would round the state after every token, for ten times the error.
"""

import torch
from torch import Tensor

from layers._support.torch_state import needs_gradient, storage_refusal
from layers.backends.common.delta import finite, of_unit_length
from layers.backends.npu import devices
from layers.backends.ops import DeltaRuleCall, PlainDeltaRuleCall
from layers.backends.reference import recurrence

_CHUNK, _MOST_HEADS, _HEAD_SIZE = 64, 64, 128


def _refusal(call: PlainDeltaRuleCall) -> str | None:
    families, (batch, tokens, heads, value_size) = ("A2", "A3", "950"), call.value.shape
    reason = devices.refusal("npu_chunk_gated_delta_rule", families, [torch.bfloat16], call.value.dtype)
    if reason := reason or storage_refusal(*call[:6]):
        return reason
    if torch.compiler.is_compiling():
        return "it is never used in a graph"
    if needs_gradient(*call[:6]):
        return "it has no backward"
    if batch == 0 or tokens < _CHUNK:
        return f"it would round the state after fewer than {_CHUNK} tokens"
    if heads > _MOST_HEADS or (call.key.shape[3], value_size) != (_HEAD_SIZE, _HEAD_SIZE):
        sizes = f"{heads} of {call.key.shape[3]} and {value_size}"
        return f"it takes up to {_MOST_HEADS} heads of {_HEAD_SIZE}, not {sizes}"
    return None if call.unit_length else "it takes queries and keys of unit length"


def plain_refusal(call: PlainDeltaRuleCall) -> str | None:
    return _refusal(call) or (None if call.state is None else "it would round the caller's state to bfloat16")


def recur_plain(call: PlainDeltaRuleCall) -> tuple[Tensor, Tensor]:
    def packed(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return x.to(dtype).flatten(0, 1).contiguous()

    value = call.value
    state = value.new_zeros(call.state_shape()) if call.state is None else call.state.mT  # [B, N, Dv, Dk]
    output, state = devices.library().npu_chunk_gated_delta_rule(
        *(packed(of_unit_length(x.float())) for x in (call.query, call.key)),
        packed(value),
        beta=packed(call.strength),
        g=packed(finite(call.log_decay), torch.float32),
        initial_state=state.bfloat16().contiguous(),
        actual_seq_lengths=value.new_full(value.shape[:1], value.shape[1], dtype=torch.int32),
        scale=call.scale,
    )
    return output.view(value.shape), state.mT.contiguous().to(call.strength.dtype)


def refusal(call: DeltaRuleCall) -> str | None:
    return _refusal(call.plain())


def recur(call: DeltaRuleCall) -> Tensor:
    def advance(part: PlainDeltaRuleCall) -> tuple[Tensor, Tensor]:
        """A packed row, or the state that trails for a rollback, may have too few tokens."""
        return (recurrence.recur_plain if _refusal(part) else recur_plain)(part)

    return recurrence.recur_by(advance, call)
