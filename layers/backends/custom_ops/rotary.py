"""This wrapper makes a rotation kernel known to autograd and to `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._support.overlap import overlap
from layers._support.torch_state import needs_gradient
from layers.backends.ops import RotaryCall

Kernel = Callable[[RotaryCall], tuple[Tensor, Tensor | None]]


def operand_refusal(call: RotaryCall) -> str | None:
    """Say why no kernel can rotate this query and key in one pass."""
    query, key = call.query, call.key
    if key is not None and key.dtype != query.dtype:
        return f"query is {query.dtype} but key is {key.dtype}"
    if query.numel() == 0 or (key is not None and key.numel() == 0):
        return "there is nothing to rotate"
    if call.positions is None and needs_gradient(call.cos, call.sin):
        return "it has no gradient for cos and sin"
    return None


def _writable(call: RotaryCall) -> bool:
    """Tell whether the operands can be overwritten where they lie, each element exactly once."""
    if any(operand.stride(-1) != 1 for operand in call.operands()):
        return False
    return call.key is None or not overlap(call.query, call.key)


def with_autograd(name: str, kernel: Kernel) -> Kernel:
    """Wrap `kernel`. It is called directly where it can be, since a custom op costs several rotations."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=())
    def op(operands: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool) -> list[Tensor]:
        query, key = operands[0], operands[1] if len(operands) == 2 else None
        results = kernel(RotaryCall(query, key, query.shape[-1], interleaved, False, cos, sin))
        return [result for result in results if result is not None]

    @op.register_fake
    def _(operands: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool) -> list[Tensor]:
        return [operand.new_empty(operand.shape) for operand in operands]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        _, cos, sin, ctx.interleaved = inputs
        ctx.save_for_backward(cos, sin)

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor], None, None, None]:
        cos, sin = ctx.saved_tensors
        return op(gradients, cos, -sin, ctx.interleaved), None, None, None  # the transpose rotates back

    op.register_autograd(backward, setup_context=remember)

    def rotate(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
        direct = not (torch.compiler.is_compiling() or needs_gradient(call.query, call.key))
        if direct and not call.inplace:
            return kernel(call)
        if direct and _writable(call):
            torch.autograd.graph.increment_version(call.operands())
            return kernel(call)
        cos, sin = call.rows()
        operands = [call.by_head(operand) for operand in call.operands()]
        return call.deliver(op(operands, cos[:, :, 0], sin[:, :, 0], call.interleaved))

    return rotate
