"""These experts need no device sync. Their weights must be stacked, as `models.load` leaves them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import without_autocast
from layers.backends.common.moe import Kernel, opaque_in_graphs
from layers.backends.cuda import devices
from layers.backends.ops import MoECall
from layers.backends.reference import moe as reference
from layers.backends.vendor import grouped_moe

_MOST_GROUPS = 1023
_MOST_GATHERED_BYTES = 2**28


def _stack(matrices: list[Tensor], numbers: list[int]) -> Tensor | None:
    """View the experts from the first of `numbers` to the last as `[experts, out, in]`, if stacked so."""
    first, count = matrices[0], numbers[-1] - numbers[0] + 1
    start, size = first.data_ptr(), first.nbytes
    for number, matrix in zip(numbers, matrices, strict=True):
        index = number - numbers[0]
        if not (0 <= index < count and matrix.data_ptr() == start + index * size and matrix.is_contiguous()):
            return None
    if first.storage_offset() * first.element_size() + count * size > first.untyped_storage().nbytes():
        return None
    return first.as_strided((count, *first.shape), (first.numel(), first.shape[1], 1))


def _stacks(call: MoECall) -> list[Tensor] | None:
    stacks = [_stack(call.matrices[projection::3], call.numbers) for projection in range(3)]
    found = [stack for stack in stacks if stack is not None]
    return found if len(found) == 3 else None


def _stack_refusal(call: MoECall) -> str | None:
    if reason := grouped_moe.refusal(call):
        return reason
    if not torch.compiler.is_compiling() and _stacks(call) is None:
        return "the experts' weights do not lie in one tensor; load the model straight to the device"
    return None


def _over_stacks(name: str, run: Callable[[MoECall, list[Tensor], Tensor, Tensor], Tensor]) -> Kernel:
    """Build a kernel from `run`, which gets the stacks, each choice's index, and whether it has one."""

    def kernel(call: MoECall) -> Tensor:
        stacks = _stacks(call)
        if stacks is None:  # a graph could not see this when it chose the operator
            return reference.mix(call)
        held = grouped_moe.matches(call.chosen, call.numbers).any(dim=1)
        results = run(call, stacks, call.chosen.flatten() - call.numbers[0], held)
        return grouped_moe.summed(call, results, held).to(call.tokens.dtype)

    return opaque_in_graphs(name, kernel)


def grouped_refusal(call: MoECall) -> str | None:
    major, _ = devices.capability(call.tokens.device) or (0, 0)
    if major not in (9, 10) or call.tokens.dtype != torch.bfloat16:
        return "but for bfloat16 on compute capability 9 or 10, it reads its counts back for each product"
    if reason := _stack_refusal(call):
        return reason
    inner, hidden = call.matrices[0].shape
    if inner % 8 or hidden % 8 or call.numbers[-1] - call.numbers[0] >= _MOST_GROUPS:
        return f"it takes up to {_MOST_GROUPS:,} experts, whose sides are multiples of 8"
    return None


def _in_groups(call: MoECall, stacks: list[Tensor], indices: Tensor, held: Tensor) -> Tensor:
    def product(rows: Tensor, projection: int, ends: Tensor) -> Tensor:
        return F.grouped_mm(rows, stacks[projection].mT, offs=ends.int())

    count = len(stacks[0])  # `grouped_mm` skips the rows past the last group
    return grouped_moe.run_experts(call, indices.where(held, count), count, product)


def gathered_refusal(call: MoECall) -> str | None:
    if reason := _stack_refusal(call):
        return reason
    if 3 * call.chosen.numel() * call.matrices[0].numel() * call.tokens.element_size() > _MOST_GATHERED_BYTES:
        return f"it would copy more than {_MOST_GATHERED_BYTES >> 20} MiB of weights"
    return None


def _gathered(call: MoECall, stacks: list[Tensor], indices: Tensor, held: Tensor) -> Tensor:
    gate, up, down = (stack.index_select(0, indices.where(held, 0)).mT for stack in stacks)
    rows = call.tokens.repeat_interleave(call.chosen.shape[1], dim=0)[:, None]
    with without_autocast(rows):
        return ((F.silu(rows @ gate) * (rows @ up)) @ down)[:, 0]


mix_grouped = _over_stacks("mix_grouped", _in_groups)
mix_gathered = _over_stacks("mix_gathered", _gathered)
