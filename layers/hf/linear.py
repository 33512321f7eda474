"""Gives a model's plain `nn.Linear` layers the CPU kernel, and keeps each the same object."""

from torch import Tensor, nn

from layers import backends
from layers.linear import checked_projection
from layers.tracing import PLAIN_TYPES


class Linear(nn.Linear):
    """The class of a patched layer. Other devices, quantized weights and mixed dtypes stay `nn.Linear`'s."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if input.is_cpu and type(weight) in PLAIN_TYPES and input.dtype is weight.dtype:
            return backends.run(checked_projection(input, [self]), None)[0]
        return super().forward(input)


def swap_class(model: nn.Module, old: type[nn.Module], new: type[nn.Module]) -> None:
    """Hooks, tied weights, and an adapter's hold on a layer all stay. Subclasses have their own reasons."""
    for module in model.modules():
        if type(module) is old:
            module.__class__ = new
