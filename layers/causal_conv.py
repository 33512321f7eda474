"""A short causal convolution over the tokens."""

import torch
from torch import Tensor, nn

from layers._support.fast_path import replay_safe
from layers.backends.ops import ConvolutionCall
from layers.cache.protocol import OpenStep
from layers.cache.spec import RingSpec
from layers.linear import reset_like_linear
from layers.operation import Operation
from layers.settings import Configured


@replay_safe
class CausalConvolution(Configured):
    """Mixes each channel with its own earlier values, then applies SiLU. `weight` is as in `nn.Conv1d`."""

    _fixed = ("dilation",)

    def __init__(self, channels: int, taps: int, dilation: int = 1, backend: str | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))
        self.dilation = dilation
        self.operation = Operation(f"convolution (taps={taps}, dilation={dilation})", backend)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_like_linear(self.weight)

    def ring_spec(self) -> RingSpec:
        return RingSpec(self.operation.backend, (self.weight.shape[2] - 1) * self.dilation + 1)

    def forward(self, x: Tensor, ring: OpenStep) -> Tensor:
        """Map `[B, S, channels]` to the same shape."""
        check_convolution(x, weight := self.weight)
        return self.operation(ConvolutionCall(*ring.remember(x), weight, self.dilation))


def check_convolution(x: Tensor, weight: Tensor) -> None:
    if x.dim() != 3 or weight.shape[:-1] != (x.shape[2], 1):
        raise ValueError(f"a weight of {list(weight.shape)} does not fit an input of shape {list(x.shape)}")
