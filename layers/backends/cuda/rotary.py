"""The Triton rotation gathers the table rows and rotates query and key in one launch."""

from typing import Any

from torch import Tensor

from layers._support.torch_state import storage_refusal
from layers.backends.cuda import kernels
from layers.backends.cuda.kernels import power_of_two
from layers.backends.custom_ops.rotary import operand_refusal, with_autograd
from layers.backends.ops import RotaryCall

_PAIRS_PER_PROGRAM = 1024


def refusal(call: RotaryCall) -> str | None:
    reason = kernels.refusal(call.query) or operand_refusal(call)
    return reason or storage_refusal(call.query, call.key, call.cos, call.sin, call.positions)


def _arguments(call: RotaryCall) -> tuple[tuple[int, int], list[Any], list[Tensor]]:
    """Return the grid, the kernel's arguments in order, and the outputs among them."""
    arguments: list[Any] = []
    outputs, most_heads = [], 0
    for operand in call.operands():
        heads = call.by_head(operand if operand.stride(-1) == 1 else operand.contiguous())
        outputs.append(operand if call.inplace else operand.new_empty(operand.shape))
        arguments += heads, *heads.stride()[:3], outputs[-1], heads.shape[2]
        most_heads = max(most_heads, heads.shape[2])
    if call.key is None:
        arguments += *arguments[:-1], 0  # the query again, with no heads

    batch, tokens = heads.shape[:2]
    cos, sin = call.cos.float().contiguous(), call.sin.float().contiguous()
    pairs, rows = cos.shape[-1] // 2, cos.numel() // cos.shape[-1]
    angle_count = rows if call.positions is None else call.positions.numel()
    arguments += cos, sin, rows, 0 if angle_count == tokens else tokens, tokens
    if call.positions is None or call.table is None:
        arguments += cos, cos, 1.0  # never read
    else:
        arguments += (
            call.positions.to(cos.device).contiguous(),
            call.table.inv_freq.as_subclass(Tensor).float(),
            call.table.amplitude,
        )

    pair_block = power_of_two(pairs)
    head_block = min(power_of_two(most_heads), max(1, _PAIRS_PER_PROGRAM // pair_block))
    tail_block = 0 if call.inplace else power_of_two(call.head_size - 2 * pairs)
    arguments += call.head_size, pairs, head_block, pair_block, tail_block
    arguments += call.interleaved, call.positions is not None, call.inplace
    return (batch * tokens, -(-most_heads // head_block)), arguments, outputs


def _launch(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    grid, arguments, outputs = _arguments(call)
    kernels.launch(kernels.source("rotary_kernel").rotate, grid, *arguments)
    return outputs[0], None if call.key is None else outputs[1]


rotate = with_autograd("rotate_triton", _launch)
