"""This module holds the causal convolution, and the gated delta rule in its chunked form."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import without_autocast
from layers._support.transfer import integers_on
from layers.backends.common.delta import of_unit_length
from layers.backends.custom_ops.recurrence import opaque_in_graphs
from layers.backends.ops import ConvolutionCall, DeltaRuleCall, History, PlainDeltaRuleCall

_CHUNK = 64

Advance = Callable[[PlainDeltaRuleCall], tuple[Tensor, Tensor]]


def convolve(call: ConvolutionCall) -> Tensor:
    history, wide = History(*call[:3]), torch.promote_types(call.input.dtype, torch.float32)
    taps = call.weight[:, 0].to(wide).unbind(dim=1)
    total = call.input * taps[-1]
    for behind in range(1, len(taps)):
        earlier = history.delayed(behind * call.dilation)
        if call.offsets is not None:
            earlier = earlier.where(call.offsets[..., None] >= behind * call.dilation, 0)
        total = total + earlier * taps[-1 - behind]
    return F.silu(total).to(call.input.dtype)


def recur_by(advance: Advance, call: DeltaRuleCall) -> Tensor:
    """Run `call` over its cached states, with `advance` for the rule itself."""
    batch, tokens, heads, value_size = shape = call.output_shape()
    states, spans, paging = call.states, call.spans, call.paging
    if states is None or spans is None or paging is None:
        return advance(call.plain())[0]
    if call.is_decode():
        return _decode(advance, call, states, spans)

    output, own = call.input.new_empty(batch * tokens, heads, value_size), paging.read(tokens)[1]
    starts = [0, *accumulate(own)]
    for number, by_row in enumerate(spans.tolist()):
        alike = defaultdict(list)  # rows that have as many tokens run together
        for row, (source, target, begin, end) in enumerate(by_row):
            alike[end - begin, own[row]].append((row, source, target, begin, starts[row]))
        for (count, new), members in alike.items():
            rows, sources, targets, begins, firsts = integers_on(states.device, members).T
            state = _first_state(states, sources, begins)
            if count:
                steps = torch.arange(count, device=rows.device)
                inputs, gates = (x.at(rows[:, None], begins[:, None] + steps) for x in call.histories())
                result, state = advance(call._replace(input=inputs, gates=gates).plain(state))
                if number == 0:
                    output[firsts[:, None] + steps[:new]] = result[:, -new:]
            states[targets] = state
    return output.view(shape)


def _decode(advance: Advance, call: DeltaRuleCall, states: Tensor, spans: Tensor) -> Tensor:
    """Take all rows over one token at once, without reading `spans`."""
    histories, outputs = call.histories(), []
    for number, own in enumerate(spans):
        sources, targets, begins, ends = own.unbind(dim=1)
        if number > 0:  # a trailing state takes an earlier token, or gates of zero, which change nothing
            rows = torch.arange(len(own), device=own.device)
            inputs, gates = (x.at(rows, begins).where((ends > begins)[:, None], 0) for x in histories)
            call = call._replace(input=inputs[:, None], gates=gates[:, None])
        output, states[targets] = advance(call.plain(_first_state(states, sources, begins)))
        outputs.append(output)
    return outputs[0]


def _first_state(states: Tensor, sources: Tensor, begins: Tensor) -> Tensor:
    return states[sources].where(begins[:, None, None, None] > 0, 0)


recur = opaque_in_graphs("recur_reference", lambda call: recur_by(recur_plain, call))


def recur_plain(call: PlainDeltaRuleCall) -> tuple[Tensor, Tensor]:
    state = call.strength.new_zeros(call.state_shape()) if call.state is None else call.state

    def by_value_head(x: Tensor) -> Tensor:
        x = x.to(state.dtype)
        if call.unit_length:
            x = of_unit_length(x)
        return x.repeat_interleave(state.shape[1] // x.shape[2], dim=2)

    parts = (
        by_value_head(call.query) * call.scale,
        by_value_head(call.key),
        call.value.to(state.dtype),
        call.strength[..., None],
        call.log_decay[..., None],
    )
    outputs = []
    with without_autocast(state):
        for chunk in zip(*(x.transpose(1, 2).split(_CHUNK, dim=2) for x in parts), strict=True):
            output, state = _advance_chunk(state, *chunk)
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(call.value.dtype), state


def _advance_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance over inputs `[B, N, tokens, ...]`. A token's write is linear in the earlier writes."""
    tokens, total = query.shape[2], log_decay.cumsum(dim=2)
    causal = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).tril()
    # Each span is summed by itself, since a difference of totals would not survive a decay of zero.
    spans = log_decay.where(causal.tril(-1), 0).cumsum(dim=2)
    decay = spans.where(causal, -torch.inf).exp()  # of token j's write, by the time of token i
    left = total.exp()  # of the state that the chunk began with

    written = strength * (value - left * (key @ state))
    if tokens > 1:
        overlap = strength * decay * (key @ key.mT)
        written = torch.linalg.solve_triangular(overlap, written, upper=False, unitriangular=True)
    output = left * (query @ state) + (decay * (query @ key.mT)) @ written
    return output, left[:, :, -1:] * state + (key.mT * decay[:, :, -1:]) @ written
