"""A graph sees a product with a quantized weight as one operator, which takes the weight's parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers.quantization.tensor import put_together, taken_apart

Kernel = Callable[[Tensor, Any, Tensor | None], Tensor]  # from an input, a quantized weight and a bias


def opaque_in_graphs(name: str, kernel: Kernel) -> Kernel:
    """Return `kernel`, as the operator `name` while compiling."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=())
    def op(
        x: Tensor, bias: Tensor | None, data: list[Tensor], extras: list[Tensor | None], formats: list[int]
    ) -> Tensor:
        return kernel(x, put_together(data, extras, formats)[0], bias)

    @op.register_fake
    def _(x: Tensor, bias: Tensor | None, data: list[Tensor], *others: object) -> Tensor:
        return x.new_empty((*x.shape[:-1], data[0].shape[0]))

    def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():
            return op(x, bias, *taken_apart([weight]))
        return kernel(x, weight, bias)

    return product
