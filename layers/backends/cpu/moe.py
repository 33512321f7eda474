"""Native routing and experts. Only the weights of chosen experts are read, so the rest can stay on disk."""

import torch
from torch import Tensor

from layers._support.torch_state import abandon_recording
from layers.backends.common.moe import one_by_one, opaque_in_graphs
from layers.backends.cpu import native
from layers.backends.cpu.linear import described, product_refusal, project
from layers.backends.cpu.native import DTYPES, address
from layers.backends.ops import MoECall, RoutingCall
from layers.quantization.tensor import is_reordered


def route_refusal(call: RoutingCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses the routing by itself"
    return native.refusal(call[:2]) or ("the input is empty" if call.logits.numel() == 0 else None)


def route(call: RoutingCall) -> tuple[Tensor, Tensor]:
    logits = call.logits.float().contiguous()
    bias = None if call.bias is None else call.bias.float().contiguous()
    tokens, experts = logits.shape
    weights = logits.new_empty((tokens, call.top_k))
    chosen = logits.new_empty((tokens, call.top_k), dtype=torch.long)
    native.run(native.kernels.route(
        logits=logits.data_ptr(), bias=address(bias), weights=weights.data_ptr(), chosen=chosen.data_ptr(),
        tokens=tokens, experts=experts, top_k=call.top_k, groups=call.groups, top_groups=call.top_groups,
        normalize=call.normalize, scale=call.scale,
    ))  # fmt: skip
    return weights, chosen


def refusal(call: MoECall) -> str | None:
    rows_each = call.chosen.numel() // len(call.numbers)
    return product_refusal(call.tokens, call.matrices, rows_each) or native.refusal((call.weights,))


def _mix(call: MoECall) -> Tensor:
    if any(map(is_reordered, call.matrices)):
        abandon_recording()
        return one_by_one(call, project)
    tokens, weights = call.tokens.contiguous(), call.weights.float().contiguous()
    chosen, output = call.chosen.long().contiguous(), tokens.new_empty(tokens.shape)
    inner_size, hidden_size = call.matrices[0].shape
    native.run(native.kernels.mix(
        dtype=DTYPES[tokens.dtype], input=tokens.data_ptr(),
        output=output.data_ptr(), weights=weights.data_ptr(), chosen=chosen.data_ptr(),
        tokens=chosen.shape[0], top_k=chosen.shape[1], hidden_size=hidden_size, inner_size=inner_size,
        numbers=call.numbers, matrices=list(map(described, call.matrices)),
        limit=call.limit or 0.0, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


mix = opaque_in_graphs("mix_cpu", _mix)
