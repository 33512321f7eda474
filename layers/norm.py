"""RMS normalization."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from layers import backends
from layers._support.fast_path import replay_safe
from layers.backends.ops import NormCall
from layers.settings import Check, Configured, flag, not_negative


@replay_safe
class RMSNorm(Configured):
    """Normalizes the last axis. The output has the input's dtype, whatever the weight's.

    A `centered` weight is stored as its difference from 1.
    """

    _checks: ClassVar[Mapping[str, Check]] = {"eps": not_negative, "centered": flag}

    def __init__(self, size: int, eps: float, backend: str | None = None, *, centered: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size) if centered else torch.ones(size))
        self.eps, self.centered = eps, centered
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        weight = plus_one(self.weight) if self.centered else self.weight
        if weight.shape != (x.shape[-1],):
            raise ValueError(
                f"the norm's weight is {list(weight.shape)}, got an input of shape {list(x.shape)}"
            )
        return backends.run(NormCall(x, weight, self.eps), self.backend)


@replay_safe
class LayerNorm(Configured, nn.LayerNorm):
    """Works like `nn.LayerNorm`, but its output has the input's dtype, whatever the weights'."""

    _fixed = ("elementwise_affine",)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        return nn.functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


def plus_one(weight: Tensor) -> Tensor:
    """Add 1 in float32 or wider, since 16 bits would round most of a small weight away."""
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1


def unit_rms(x: Tensor, eps: float, backend: str | None) -> Tensor:
    """Apply an RMS norm without a weight."""
    return backends.run(NormCall(x, x.new_ones(x.shape[-1]), eps), backend)
