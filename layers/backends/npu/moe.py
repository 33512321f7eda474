"""Ascend runs float experts as grouped matrix products, and many tokens through integer experts in turn."""

from functools import partial

import torch
from torch import Tensor

from layers.backends.common.moe import one_by_one
from layers.backends.npu import devices, linear
from layers.backends.ops import MoECall
from layers.backends.vendor import grouped_moe

_MOST_LISTED, _MOST_STACKED = 128, 1024  # experts in one product

# The numbers of some experts, and for each projection their transposed weights, listed or as one stack.
_Pass = tuple[list[int], list[list[Tensor]]]


def refusal(call: MoECall) -> str | None:
    dtype = call.tokens.dtype
    reason = devices.refusal("npu_grouped_matmul", ("A2", "A3", "950"), devices.ALL_DTYPES, dtype)
    if reason := reason or grouped_moe.refusal(call):
        return reason
    if dtype == torch.float32 and grouped_moe.stacks_of(call) is None:
        return "float32 weights must lie in one tensor, which a graph cannot see"
    return "its matrices have sides under 65,536" if max(call.matrices[0].shape) >= 65_536 else None


def _passes(call: MoECall) -> list[_Pass]:
    stacks = grouped_moe.stacks_of(call)

    def weights(projection: int, experts: slice) -> list[Tensor]:
        if stacks is not None:
            return [stacks[projection]["data"][experts].mT]
        listed = [matrix.t() for matrix in call.matrices[projection::3][experts]]
        return listed if len(listed) > 1 else [listed[0][None]]  # a lone weight is read as a stack

    step = _MOST_LISTED if stacks is None else _MOST_STACKED
    slices = [slice(start, start + step) for start in range(0, len(call.numbers), step)]
    return [(call.numbers[own], [weights(projection, own) for projection in range(3)]) for own in slices]


def _product(weights: list[list[Tensor]], rows: Tensor, projection: int, ends: Tensor) -> Tensor:
    return devices.library().npu_grouped_matmul(
        [rows], weights[projection], group_list=ends, split_item=2, group_type=0, group_list_type=0
    )[0]


def mix(call: MoECall) -> Tensor:
    sums = []
    for numbers, weights in call.once("passes", lambda: _passes(call)):
        # The groups must cover all rows, so the choices of other experts join the first, to be dropped.
        matches = grouped_moe.matches(call.chosen, numbers)
        group = matches.float().argmax(dim=1)
        results = grouped_moe.run_experts(call, group, len(numbers), partial(_product, weights))
        sums.append(grouped_moe.summed(call, results, matches.any(dim=1)))
    return grouped_moe.total(sums, call.tokens.dtype)


def in_turn_refusal(call: MoECall) -> str | None:
    if torch.compiler.is_compiling():
        return "it reads the choices back"
    dtype = call.tokens.dtype

    def first_reason() -> str | None:
        return next(filter(None, (linear.weight_refusal(matrix, dtype) for matrix in call.matrices)), None)

    reason = grouped_moe.call_refusal(call) or linear.input_refusal(call.tokens)
    return reason or call.once(("integers", dtype), first_reason)


def mix_in_turn(call: MoECall) -> Tensor:
    return one_by_one(call, linear.project)
