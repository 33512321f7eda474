"""The reference routes tokens, and runs the experts one after another."""

from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import with_gradients
from layers.backends.common.moe import one_by_one, opaque_in_graphs
from layers.backends.ops import MoECall, RoutingCall
from layers.backends.reference.linear import project


def route(call: RoutingCall) -> tuple[Tensor, Tensor]:
    logits, bias = call.logits, call.bias
    scores = logits.softmax(dim=-1) if bias is None else logits.sigmoid()
    ranking = scores if bias is None else scores + bias
    if call.top_groups < call.groups:
        grouped = ranking.unflatten(-1, (call.groups, -1))
        # V2 ranks a group by its best expert, V3 by its best two.
        counted = 1 if bias is None else min(2, grouped.shape[-1])
        group_ranking = grouped.topk(counted).values.sum(dim=-1)
        best = group_ranking.topk(call.top_groups).indices
        eligible = torch.zeros_like(group_ranking, dtype=torch.bool).scatter(-1, best, True)
        ranking = grouped.where(eligible[..., None], -torch.inf).flatten(-2)
    chosen = ranking.topk(call.top_k).indices
    weights = scores.gather(-1, chosen)
    if call.normalize:
        weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
    return weights * call.scale, chosen


mix = opaque_in_graphs("mix_reference", lambda call: one_by_one(call, project))


def mix_with_gradients(call: MoECall) -> Tensor:
    """Run `call` as one operator of a graph that trains. Its backward runs the experts again."""
    tokens, device = call.tokens, call.tokens.device.type
    if torch.is_autocast_enabled(device):  # which does not reach inside an operator
        tokens = tokens.to(torch.get_autocast_dtype(device))
    return _forward([tokens, call.weights, *call.matrices], call.chosen, call.numbers, call.limit).to(
        call.tokens.dtype
    )


def _mixed(inputs: list[Tensor], chosen: Tensor, numbers: list[int], limit: float | None) -> Tensor:
    """`inputs` holds all that has a gradient: the tokens, their weights, and then the matrices."""
    return one_by_one(MoECall(inputs[0], inputs[1], chosen, numbers, inputs[2:], limit), project).contiguous()


_forward = torch.library.custom_op("ropewalk::mix_forward", _mixed, mutates_args=())
_forward.register_fake(lambda inputs, *others: inputs[0].new_empty(inputs[0].shape))


@torch.library.custom_op("ropewalk::mix_backward", mutates_args=())
def _backward(
    gradient: Tensor, inputs: list[Tensor], chosen: Tensor, numbers: list[int], limit: float | None
) -> list[Tensor]:
    with with_gradients():
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = _mixed(leaves, chosen, numbers, limit)
        found = torch.autograd.grad(output, leaves, gradient, materialize_grads=True)
    return [x.contiguous() for x in found]


_backward.register_fake(lambda gradient, inputs, *others: [x.new_empty(x.shape) for x in inputs])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1], *inputs[0])
    ctx.settings = inputs[2:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    chosen, *inputs = ctx.saved_tensors
    return _backward(gradient, inputs, chosen, *ctx.settings), None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
