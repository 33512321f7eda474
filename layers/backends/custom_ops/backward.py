"""This wrapper joins a kernel to its backward kernel, which needs nothing but the forward's arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support.torch_state import is_batched, needs_gradient


class Passes(NamedTuple):
    """All four take the operator's arguments, of which the first `operands` are differentiable or None.

    `backward` takes the gradients of the results before those, and gives a contiguous gradient for each
    operand that is not None. `empty` only allocates the results. `traceable` computes them in PyTorch's own
    operators, for a second derivative or a batch of gradients.
    """

    forward: Callable[..., list[Tensor]]
    backward: Callable[..., list[Tensor]]
    empty: Callable[..., list[Tensor]]
    traceable: Callable[..., Sequence[Tensor]]
    operands: int


def with_backward(name: str, schema: str, passes: Passes) -> Callable[..., list[Tensor]]:
    """Register the operators `name` and `name_backward`. `schema` lists the arguments, tensors first."""
    tensors = schema.count("Tensor")
    forward_op = torch.library.custom_op(
        f"ropewalk::{name}", passes.forward, mutates_args=(), schema=f"({schema}) -> Tensor[]"
    )
    backward_op = torch.library.custom_op(
        f"ropewalk::{name}_backward", passes.backward, mutates_args=(),
        schema=f"(Tensor[] gradients, {schema}) -> Tensor[]",
    )  # fmt: skip
    forward_op.register_fake(passes.empty)

    @backward_op.register_fake
    def _(gradients: list[Tensor], *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arguments[: passes.operands] if x is not None]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.options = inputs[tensors:]
        ctx.save_for_backward(*inputs[:tensors])

    def backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
        arguments = (*ctx.saved_tensors, *ctx.options)
        if torch.is_grad_enabled() or any(map(is_batched, gradients)):
            return traced_gradients(passes.traceable, arguments, passes.operands, gradients)
        found = iter(backward_op(gradients, *arguments))
        return tuple(
            next(found) if i < passes.operands and x is not None else None for i, x in enumerate(arguments)
        )

    forward_op.register_autograd(backward, setup_context=remember)

    def run(*arguments: Any) -> list[Tensor]:
        direct = not (torch.compiler.is_compiling() or needs_gradient(*arguments[: passes.operands]))
        return passes.forward(*arguments) if direct else forward_op(*arguments)

    return run


def traced_gradients(
    function: Callable[..., Sequence[Tensor]],
    arguments: tuple[Any, ...],
    operands: int,
    gradients: list[Tensor],
) -> tuple[Tensor | None, ...]:
    """Differentiate `function` in PyTorch, and return a gradient or None for each argument."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the operands apart, should one be made from another or be passed twice.
        views = {i: x.view_as(x) for i, x in enumerate(arguments[:operands]) if needs_gradient(x)}
        results = function(*(views.get(i, x) for i, x in enumerate(arguments)))
    outputs, given = zip(
        *(pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad), strict=True
    )
    found = torch.autograd.grad(outputs, list(views.values()), given, create_graph=again, allow_unused=True)
    return tuple(map(dict(zip(views, found, strict=True)).get, range(len(arguments))))
