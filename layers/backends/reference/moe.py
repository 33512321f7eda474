"""The reference routes tokens, and runs the experts one after another."""

import torch
from torch import Tensor

from layers.backends.common.moe import one_by_one, opaque_in_graphs
from layers.backends.ops import RoutingCall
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
