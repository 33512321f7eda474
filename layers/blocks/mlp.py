"""The gated MLP, also known as SwiGLU."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from typing_extensions import Self

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.activation import silu
from layers.backends.common.moe import gate_within
from layers.blocks.base import Block, Device, building
from layers.blocks.configs import LayerConfig
from layers.linear import Linear, project
from layers.settings import Check, flag, optional


@replay_safe
class GatedMLP(Block):
    """Computes `down(silu(gate(x)) * up(x))`.

    Args:
        limit: Caps `gate(x)` from above, and `up(x)` on both sides, as DeepSeek-V4 does.
    """

    _checks: ClassVar[Mapping[str, Check]] = {"limit": optional(checks.positive)}

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        limit: float | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        outer = checks.integer("hidden_size", hidden_size)
        inner = checks.integer("intermediate_size", intermediate_size)
        self.limit, bias = limit, flag("bias", bias)
        self._backend = backend
        with building(self, device, dtype):
            self.gate_proj = Linear(outer, inner, bias, backend)
            self.up_proj = Linear(outer, inner, bias, backend)
            self.down_proj = Linear(inner, outer, bias, backend)

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build the MLP of a layer that has no experts. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx)
        if layer.has_experts():
            raise ValueError(f"layer {layer_idx} has experts; use MixtureOfExperts.from_config")
        sizes = layer.config.hidden_size, layer.config.intermediate_size
        return cls(*sizes, **{"bias": layer.setting("mlp_bias"), **options})

    def forward(self, hidden: Tensor) -> Tensor:
        """Map `[..., hidden_size]` to the same shape."""
        checks.float_tensor("hidden", hidden)
        inner = project(hidden, self.gate_proj, self.up_proj, gated=self.limit is None)
        if self.limit is None:
            return self.down_proj(inner[0])
        return self.down_proj(gate_within(self.limit, *inner, silu=partial(silu, backend=self._backend)))
