"""This module holds the causal convolution, and the gated delta rule in its chunked form."""

from collections import defaultdict
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import without_autocast
from layers.backends.custom_ops.recurrence import opaque_in_graphs
from layers.backends.ops import ConvolutionCall, DeltaRuleCall, History

_CHUNK = 64
_LENGTH_EPSILON = 1e-6  # under the root of a query's or a key's length


def convolve(call: ConvolutionCall) -> Tensor:
    history, wide = History(*call[:3]), torch.promote_types(call.input.dtype, torch.float32)
    taps = call.weight[:, 0].to(wide).unbind(dim=1)
    total = call.input * taps[-1]
    for behind in range(1, len(taps)):
        total = total + history.delayed(behind * call.dilation) * taps[-1 - behind]
    return F.silu(total).to(call.input.dtype)


def _recur(call: DeltaRuleCall) -> Tensor:
    batch, tokens, heads, value_size = shape = call.output_shape()
    states, spans, paging = call.states, call.spans, call.paging
    if states is None or spans is None or paging is None:
        blank = call.gates.new_zeros(batch, heads, call.key_size, value_size)
        return _advance(call, call.input, call.gates, blank)[0]

    output, own = call.input.new_empty(batch * tokens, heads, value_size), paging.read(tokens)[1]
    starts = [0, *accumulate(own)]
    for number, by_row in enumerate(spans.tolist()):
        alike = defaultdict(list)  # rows that have as many tokens run together
        for row, (source, target, begin, end) in enumerate(by_row):
            alike[end - begin, own[row]].append((row, source, target, begin, starts[row]))
        for (count, new), members in alike.items():
            rows, sources, targets, begins, firsts = paging.lengths.new_tensor(members).T
            state = states[sources].where(begins[:, None, None, None] > 0, 0)
            if count:
                steps = torch.arange(count, device=rows.device)
                inputs, gates = (x.at(rows[:, None], begins[:, None] + steps) for x in call.histories())
                result, state = _advance(call, inputs, gates, state)
                if number == 0:
                    output[firsts[:, None] + steps[:new]] = result[:, -new:]
            states[targets] = state
    return output.view(shape)


recur = opaque_in_graphs("recur_reference", _recur)


def _advance(call: DeltaRuleCall, inputs: Tensor, gates: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs of these tokens, and the state after them."""
    heads, keys = state.shape[1], call.key_heads * call.key_size
    query, key, value = inputs.to(state.dtype).tensor_split([keys, 2 * keys], dim=-1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(-1, (call.key_heads, -1))
        x = x * (x.square().sum(dim=-1, keepdim=True) + _LENGTH_EPSILON).rsqrt()
        return x.repeat_interleave(heads // call.key_heads, dim=2)

    parts = (
        unit_heads(query) * call.key_size**-0.5,
        unit_heads(key),
        value.unflatten(-1, (heads, -1)),
        *gates[..., None].chunk(2, dim=2),
    )
    outputs = []
    with without_autocast(inputs):
        for chunk in zip(*(x.transpose(1, 2).split(_CHUNK, dim=2) for x in parts), strict=True):
            output, state = _advance_chunk(state, *chunk)
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(inputs.dtype), state


def _advance_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, strength: Tensor, log_decay: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance over inputs `[B, N, tokens, ...]`. A token's write is linear in the earlier writes."""
    tokens, total = query.shape[2], log_decay.cumsum(dim=2)
    causal = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).tril()
    decay = (total - total.mT).where(causal, -torch.inf).exp()  # of token j's write, by the time of token i
    left = total.exp()  # of the state that the chunk began with

    written = strength * (value - left * (key @ state))
    if tokens > 1:
        overlap = strength * decay * (key @ key.mT)
        written = torch.linalg.solve_triangular(overlap, written, upper=False, unitriangular=True)
    output = left * (query @ state) + (decay * (query @ key.mT)) @ written
    return output, left[:, :, -1:] * state + (key.mT * decay[:, :, -1:]) @ written
