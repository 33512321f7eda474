"""RMS normalization."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers import backends
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.backends.ops import NormCall
from layers.blocks.base import Block, Device, building
from layers.blocks.configs import LayerConfig
from layers.settings import Check, Configured, flag, not_negative


@replay_safe
class RMSNorm(Block):
    """Scales the last axis to a root mean square of 1, and then by a weight for each channel.

    The output has the input's dtype, whatever the weight's.

    Args:
        centered: Stores the weight as its difference from 1, as Qwen3-Next and its successors do.
    """

    _checks: ClassVar[Mapping[str, Check]] = {"eps": not_negative, "centered": flag}

    def __init__(
        self,
        size: int,
        eps: float = 1e-6,
        *,
        centered: bool = False,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.centered, self.backend = eps, centered, backend
        with building(self, device, dtype):
            self.weight = nn.Parameter(torch.empty(checks.integer("size", size)))
        self.reset_parameters()

    @classmethod
    def from_config(cls, config: Any, layer_idx: int = 0, **options: Any) -> Self:
        """Build the norm of a layer's hidden states. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx)
        defaults = {"eps": layer.config.rms_norm_eps, "centered": layer.variant.centered_norm}
        return cls(layer.config.hidden_size, **defaults | options)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.centered else 1.0)

    def forward(self, x: Tensor) -> Tensor:
        """Map `[..., size]` to the same shape."""
        checks.float_tensor("the norm's input", x)
        weight = plus_one(self.weight) if self.centered else self.weight
        if weight.shape != x.shape[-1:]:
            raise ValueError(
                f"the norm's weight is {list(weight.shape)}, got an input of shape {list(x.shape)}"
            )
        return backends.run(NormCall(x, weight, self.eps), self.backend)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}, centered={self.centered}"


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
