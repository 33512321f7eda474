"""`grouped_mm` runs many tokens through bfloat16 experts that are stacked, as `models.load` leaves them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends.common.moe import opaque_in_graphs
from layers.backends.cuda import devices
from layers.backends.ops import MoECall
from layers.backends.reference import moe as reference
from layers.backends.vendor import grouped_moe

_MOST_GROUPS = 1023
_LEAST_TOKENS = 16  # for each expert. With fewer, its dozen launches take longer than its products save


def _is_stack(matrices: list[Tensor], numbers: list[int]) -> bool:
    """Tell whether the experts from the first of `numbers` to the last lie in one tensor."""
    first, count = matrices[0], numbers[-1] - numbers[0] + 1
    start, size = first.data_ptr(), first.nbytes
    for number, matrix in zip(numbers, matrices, strict=True):
        index = number - numbers[0]
        if not (0 <= index < count and matrix.data_ptr() == start + index * size and matrix.is_contiguous()):
            return False
    return first.storage_offset() * first.element_size() + count * size <= first.untyped_storage().nbytes()


def _are_stacked(call: MoECall) -> bool:
    return call.once("stacked", lambda: all(_is_stack(call.matrices[i::3], call.numbers) for i in range(3)))


def refusal(call: MoECall) -> str | None:
    major, _ = devices.capability(call.tokens.device) or (0, 0)
    if major not in (9, 10) or call.tokens.dtype != torch.bfloat16:
        return "but for bfloat16 on compute capability 9 or 10, it reads its counts back for each product"
    if call.chosen.numel() < _LEAST_TOKENS * len(call.numbers):
        return f"it pays from {_LEAST_TOKENS} tokens an expert"
    if reason := grouped_moe.refusal(call):
        return reason
    inner, hidden = call.matrices[0].shape
    if inner % 8 or hidden % 8 or call.numbers[-1] - call.numbers[0] >= _MOST_GROUPS:
        return f"it takes up to {_MOST_GROUPS:,} experts, whose sides are multiples of 8"
    if not torch.compiler.is_compiling() and not _are_stacked(call):
        return "the experts' weights do not lie in one tensor; load the model straight to the device"
    return None


def _mix(call: MoECall) -> Tensor:
    if not _are_stacked(call):  # a graph could not see this when it chose the operator
        return reference.mix(call)
    count = call.numbers[-1] - call.numbers[0] + 1

    def product(rows: Tensor, projection: int, ends: Tensor) -> Tensor:
        first = call.matrices[projection]
        stack = first.as_strided((count, *first.shape), (first.numel(), first.shape[1], 1))
        return F.grouped_mm(rows, stack.mT, offs=ends.int())

    held = grouped_moe.matches(call.chosen, call.numbers).any(dim=1)
    group = (call.chosen.flatten() - call.numbers[0]).where(held, count)  # rows past the last are skipped
    results = grouped_moe.run_experts(call, group, count, product)
    return grouped_moe.summed(call, results, held).to(call.tokens.dtype)


mix = opaque_in_graphs("mix_grouped", _mix)
