"""The gated delta rule: linear attention whose memory is one matrix a head, however long the text."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.activation import sigmoid, silu, softplus
from layers.backends.ops import DeltaRuleCall
from layers.blocks.base import Device, building, size_or
from layers.blocks.configs import HYBRID, QWEN4, LayerConfig
from layers.blocks.mixer import Mixer
from layers.blocks.norm import RMSNorm
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec, recurrence_spec
from layers.causal_conv import CausalConvolution
from layers.linear import Linear, project
from layers.operation import Operation
from layers.rotary.angles import Angles
from layers.settings import Check, flag


def _gate_name(name: str, value: str) -> str:
    checks.one_of(name, value, ("silu", "swish", "sigmoid"))
    return value


@replay_safe
class GatedDeltaNet(Mixer):
    """Each token fades the memory, then corrects what the memory recalls for its key towards its value.

    The order of the tokens is all that it knows of their positions, so `positions` changes nothing.

    Args:
        num_heads: The value heads, each of which has a memory of `[head_size, value_size]`.
        head_size: The channels of a query or key. It defaults to `hidden_size // num_heads`.
        num_key_heads: Must divide `num_heads`, which is its default.
        value_size: Defaults to `head_size`.
        conv_size: The tokens that a short convolution mixes before the rule.
        fused: Has two input projections that are ordered by key head, as Qwen3-Next has, instead of four.
        output_gate: "silu" or "sigmoid".
    """

    _takes_masks = _rotates = False
    _fixed = (*Mixer._fixed, "key_size", "value_size", "fused")
    _checks: ClassVar[Mapping[str, Check]] = {
        "key_heads": checks.integer,
        "value_heads": checks.integer,
        "output_gate": _gate_name,
    }

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        head_size: int | None = None,
        num_key_heads: int | None = None,
        value_size: int | None = None,
        conv_size: int = 4,
        eps: float = 1e-6,
        fused: bool = False,
        output_gate: str = "silu",
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size)
        self.value_heads = heads = checks.integer("num_heads", num_heads)
        self.key_heads = size_or(heads, "num_key_heads", num_key_heads)
        if heads % self.key_heads:
            raise ValueError(f"num_heads must be a multiple of the {self.key_heads} key heads, got {heads}")
        self.key_size = key_size = size_or(hidden_size // heads, "head_size", head_size)
        self.value_size = value_size = size_or(key_size, "value_size", value_size)
        self.fused, self.output_gate = flag("fused", fused), output_gate
        keys, values = self.key_heads * key_size, heads * value_size
        with building(self, device, dtype):
            if fused:
                self.in_proj_qkvz = Linear(hidden_size, 2 * keys + 2 * values, False, backend)
                self.in_proj_ba = Linear(hidden_size, 2 * heads, False, backend)
            else:
                self.in_proj_qkv = Linear(hidden_size, 2 * keys + values, False, backend)
                self.in_proj_z = Linear(hidden_size, values, False, backend)
                self.in_proj_b = Linear(hidden_size, heads, False, backend)
                self.in_proj_a = Linear(hidden_size, heads, False, backend)
            taps = checks.integer("conv_size (the kernel size)", conv_size, most=2**16)
            self.conv1d = CausalConvolution(2 * keys + values, taps, backend=backend)
            self.dt_bias, self.A_log = nn.Parameter(torch.empty(heads)), nn.Parameter(torch.empty(heads))
            self._reset_decay()
            self.recurrence = Operation(f"delta rule (key_size={key_size}, value_size={value_size})", backend)
            self.norm = RMSNorm(value_size, eps, backend=backend)
            self.out_proj = Linear(values, hidden_size, False, backend)
        self._ring = self.conv1d.ring_spec()

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build a layer's linear attention. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx, HYBRID | QWEN4)
        layer.layer_type("linear_attention")
        config = layer.config
        arguments = {
            "num_key_heads": config.linear_num_key_heads,
            "head_size": config.linear_key_head_dim,
            "value_size": config.linear_value_head_dim,
            "conv_size": config.linear_conv_kernel_dim,
            "eps": config.rms_norm_eps,
            "fused": config.model_type == "qwen3_next",
            "output_gate": (config.model_type in QWEN4 and config.output_gate_type) or config.hidden_act,
        }
        return cls(config.hidden_size, config.linear_num_value_heads, **arguments | options)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_decay()

    def cache_spec(self) -> CacheSpec:
        return {"conv1d": self._ring, "rule": recurrence_spec(*self._ring)}

    def mix(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        mixed, gate, strength, dt = self._project_fused(hidden) if self.fused else self._project(hidden)
        mixed = self.conv1d(mixed, step["conv1d"])
        wide, backend = torch.promote_types(mixed.dtype, torch.float32), self.recurrence.backend
        log_decay = -self.A_log.to(wide).exp() * softplus(dt.to(wide) + self.dt_bias.to(wide), backend)
        gates = torch.cat((sigmoid(strength.to(wide), backend), log_decay), dim=-1)
        recalled = step["rule"].recur(self._checked_call(mixed, gates), self.recurrence)
        gate = (sigmoid if self.output_gate == "sigmoid" else silu)(gate, backend)
        return self.out_proj(self.norm(recalled).flatten(2) * gate)

    @torch.no_grad()
    def _reset_decay(self) -> None:
        """Draw rates and time steps as Mamba-2 does, so that heads remember from one to a thousand tokens."""
        if not self.A_log.is_meta:
            self.A_log.uniform_(1, 16).log_()
            self.dt_bias.uniform_(
                math.log(0.001), math.log(0.1)
            ).exp_().expm1_().log_()  # undoes the softplus

    def _project(self, hidden: Tensor) -> list[Tensor]:
        """Return queries, keys and values side by side, the output gate, beta and the time step."""
        return project(hidden, self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a)

    def _project_fused(self, hidden: Tensor) -> list[Tensor]:
        wide, narrow = (
            x.unflatten(-1, (self.key_heads, -1)) for x in project(hidden, self.in_proj_qkvz, self.in_proj_ba)
        )
        values = self.value_heads // self.key_heads * self.value_size
        parts = *wide.split([self.key_size, self.key_size, values, values], dim=-1), *narrow.chunk(2, dim=-1)
        query, key, value, *others = (x.flatten(2) for x in parts)
        return [torch.cat((query, key, value), dim=-1), *others]

    def _checked_call(self, mixed: Tensor, gates: Tensor) -> DeltaRuleCall:
        heads = self.value_heads
        channels = 2 * self.key_heads * self.key_size + heads * self.value_size
        fits = mixed.shape[2:] == (channels,) and gates.shape == (*mixed.shape[:2], 2 * heads)
        if not fits or heads % self.key_heads:
            raise ValueError(
                f"the rule takes {channels} channels and {2 * heads} gates a token, "
                f"got {list(mixed.shape)} and {list(gates.shape)}"
            )
        return DeltaRuleCall(mixed, gates, self.key_heads, self.key_size)
