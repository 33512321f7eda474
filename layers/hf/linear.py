"""A model's plain `nn.Linear` layers get the CPU kernel, and each stays the same object."""

from torch import Tensor, nn

from layers import backends
from layers._support.torch_state import PLAIN_TYPES
from layers.linear import checked_projection


class Linear(nn.Linear):
    """A patched layer has this class. Other devices, quantized weights and mixed dtypes use `nn.Linear`."""

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        # A wrapper may still hold this method when `unpatch` has given the layer its own class back.
        plain = isinstance(self, Linear) and type(weight) in PLAIN_TYPES
        if plain and input.is_cpu and input.dtype is weight.dtype:
            return backends.run(checked_projection(input, [self]), None)[0]
        return nn.Linear.forward(self, input)
