"""These kernels route tokens and run experts. They read only the chosen, so the rest can stay on disk."""

import torch
from torch import Tensor

from layers._support.torch_state import abandon_recording
from layers.backends.common.moe import one_by_one, opaque_in_graphs
from layers.backends.cpu import native
from layers.backends.cpu.linear import as_argument, may_round_floats, product_refusal, project
from layers.backends.cpu.native import kernels
from layers.backends.ops import MoECall, RoutingCall
from layers.quantization.tensor import is_reordered


def route_refusal(call: RoutingCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the routing by itself"
    return native.refusal(call[:2]) or ("the input is empty" if call.logits.numel() == 0 else None)


def route(call: RoutingCall) -> tuple[Tensor, Tensor]:
    logits = call.logits.float().contiguous()
    bias = None if call.bias is None else call.bias.float().contiguous()
    tokens = logits.shape[0]
    weights = logits.new_empty((tokens, call.top_k))
    chosen = logits.new_empty((tokens, call.top_k), dtype=torch.long)
    native.run(kernels.route(
        logits=logits, top_k=call.top_k, bias=bias, weights=weights, chosen=chosen, groups=call.groups,
        top_groups=call.top_groups, normalize=call.normalize, scale=call.scale,
    ))  # fmt: skip
    return weights, chosen


def refusal(call: MoECall) -> str | None:
    rows_each = call.chosen.numel() // len(call.numbers)
    return product_refusal(call.tokens, call.matrices, rows_each) or native.refusal((call.weights,))


def _run_experts(call: MoECall) -> Tensor:
    if any(map(is_reordered, call.matrices)):
        abandon_recording()
        return one_by_one(call, project)
    tokens, weights = call.tokens.contiguous(), call.weights.float().contiguous()
    chosen, output = call.chosen.long().contiguous(), tokens.new_empty(tokens.shape)
    native.run(kernels.moe(
        input=tokens, top_k=chosen.shape[1], inner_size=call.matrices[0].shape[0], output=output,
        weights=weights, chosen=chosen, numbers=call.numbers, matrices=list(map(as_argument, call.matrices)),
        limit=call.limit, round_floats=may_round_floats(), threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


run_experts = opaque_in_graphs("mix_cpu", _run_experts)
