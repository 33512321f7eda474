"""Ascend runs experts as grouped matrix products, or else many tokens through integer experts in turn.

The grouped product takes float weights, and int8 with one scale a row. It takes no float codes, no groups of
int8, and in CANN 8.5 no int4 that is packed along the inputs, as ours is.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from layers.backends.common.moe import one_by_one
from layers.backends.npu import devices, linear
from layers.backends.ops import MoECall
from layers.backends.vendor import grouped_moe
from layers.quantization.tensor import QuantizedTensor

_MOST_LISTED, _MOST_STACKED = 128, 1024  # experts in one product


class _Weights(NamedTuple):
    """Holds one projection of some experts."""

    matrices: list[Tensor]  # transposed; one for each expert, or one stack
    scales: Tensor | None = None  # [experts, rows], for codes of int8
    zeros: Tensor | None = None


def _is_int8_by_row(weight: Tensor) -> bool:
    if not isinstance(weight, QuantizedTensor) or weight.code != "int8" or weight.order is not None:
        return False
    return weight.codes.shape == weight.shape and weight.scales.shape == (weight.shape[0], 1)


def refusal(call: MoECall) -> str | None:
    dtype, integers = call.tokens.dtype, all(map(_is_int8_by_row, call.matrices[:3]))
    dtypes = devices.HALF_DTYPES if integers else devices.ALL_DTYPES
    reason = devices.refusal("npu_grouped_matmul", ("A2", "A3", "950"), dtypes, dtype)
    if reason := reason or (grouped_moe.call_refusal if integers else grouped_moe.refusal)(call):
        return reason
    if (integers or dtype == torch.float32) and grouped_moe.stacks_of(call) is None:
        return "weights of int8 or float32 must lie in one tensor, which a graph cannot see"
    return "its matrices have sides under 65,536" if max(call.matrices[0].shape) >= 65_536 else None


def _passes(call: MoECall) -> list[tuple[list[int], list[_Weights]]]:
    """List the numbers of the experts in each pass, and their three projections."""
    stacks = grouped_moe.stacks_of(call)

    def weights(projection: int, experts: slice) -> _Weights:
        if stacks is None:
            listed = [matrix.t() for matrix in call.matrices[projection::3][experts]]
            return _Weights(listed if len(listed) > 1 else [listed[0][None]])  # a lone one is read as a stack
        parts = {name: x[experts] for name, x in stacks[projection].items()}
        if "data" in parts:
            return _Weights([parts["data"].mT])
        codes = parts.pop("codes").view(torch.int8)
        return _Weights([codes.mT], **{name: x[..., 0] for name, x in parts.items()})

    step = _MOST_LISTED if stacks is None else _MOST_STACKED
    slices = [slice(start, start + step) for start in range(0, len(call.numbers), step)]
    return [(call.numbers[own], [weights(projection, own) for projection in range(3)]) for own in slices]


def _product(weights: list[_Weights], rows: Tensor, projection: int, ends: Tensor) -> Tensor:
    (matrices, scales, zeros), options = weights[projection], {}
    if scales is not None:
        scales, offsets = linear.factors(scales, zeros, rows.dtype)
        offsets = torch.zeros_like(scales) if offsets is None else offsets  # it insists on them
        options = {"antiquant_scale": [scales], "antiquant_offset": [offsets]}
    return devices.library().npu_grouped_matmul(
        [rows], matrices, group_list=ends, split_item=2, group_type=0, group_list_type=0, **options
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
