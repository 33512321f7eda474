"""Ascend runs the experts as grouped matrix products."""

from functools import partial

import torch
from torch import Tensor

from layers.backends.npu import devices
from layers.backends.ops import MoECall
from layers.backends.vendor import grouped_moe

_MOST_EXPERTS = 128  # in one list of weights


def refusal(call: MoECall) -> str | None:
    reason = devices.refusal("npu_grouped_matmul", ("A2", "A3"), devices.HALF_DTYPES, call.tokens.dtype)
    if reason := reason or grouped_moe.refusal(call):
        return reason
    return "its matrices have sides under 65,536" if max(call.matrices[0].shape) >= 65_536 else None


def _product(matrices: list[Tensor], rows: Tensor, projection: int, ends: Tensor) -> Tensor:
    weights = [matrix.t() for matrix in matrices[projection::3]]
    weights = weights if len(weights) > 1 else [weights[0][None]]  # a lone weight is read as a stack
    return devices.library().npu_grouped_matmul(
        [rows], weights, group_list=ends, split_item=2, group_type=0, group_list_type=0
    )[0]


def mix(call: MoECall) -> Tensor:
    sums = []
    for start in range(0, len(call.numbers), _MOST_EXPERTS):
        numbers = call.numbers[start : start + _MOST_EXPERTS]
        product = partial(_product, call.matrices[3 * start : 3 * (start + _MOST_EXPERTS)])
        # The groups must cover all rows, so the choices of other experts join the first, to be dropped.
        matches = grouped_moe.matches(call.chosen, numbers)
        results = grouped_moe.run_experts(call, matches.float().argmax(dim=1), len(numbers), product)
        sums.append(grouped_moe.summed(call, results, matches.any(dim=1)))
    return (sums[0] if len(sums) == 1 else torch.stack(sums).sum(dim=0)).to(call.tokens.dtype)
