"""The gated delta rule: linear attention whose memory is one matrix a head, however long the text."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.backends.ops import DeltaRuleCall
from layers.cache.protocol import Cache, open_step
from layers.cache.spec import CacheSpec, recurrence_spec
from layers.cached_layer import CachedLayer
from layers.causal_conv import CausalConvolution
from layers.linear import Linear, project
from layers.norm import RMSNorm
from layers.operation import Operation
from layers.settings import Check


def _gate_name(name: str, value: str) -> str:
    checks.one_of("the output gate", value, ("silu", "swish", "sigmoid"))
    return value


@replay_safe
class GatedDeltaNet(CachedLayer):
    """Each token fades the memory, then corrects what the memory recalls for its key towards its value.

    Args:
        fused: Has two input projections that are ordered by key head, as Qwen3-Next has, instead of four.
        output_gate: "silu" or "sigmoid".
    """

    _takes_masks = False
    _fixed = ("key_size", "value_size", "fused")
    _checks: ClassVar[Mapping[str, Check]] = {
        "key_heads": checks.integer,
        "value_heads": checks.integer,
        "output_gate": _gate_name,
    }

    def __init__(
        self,
        hidden_size: int,
        *,
        key_heads: int,
        key_size: int,
        value_heads: int,
        value_size: int,
        taps: int,
        eps: float,
        fused: bool = False,
        output_gate: str = "silu",
        backend: str | None = None,
    ) -> None:
        super().__init__()
        if value_heads % key_heads:
            raise ValueError(
                f"the value heads must be a multiple of the {key_heads} key heads, got {value_heads}"
            )
        self.key_heads, self.key_size = key_heads, key_size
        self.value_heads, self.value_size = value_heads, value_size
        self.fused, self.output_gate = fused, output_gate
        keys, values = key_heads * key_size, value_heads * value_size
        if fused:
            self.in_proj_qkvz = Linear(hidden_size, 2 * keys + 2 * values, False, backend)
            self.in_proj_ba = Linear(hidden_size, 2 * value_heads, False, backend)
        else:
            self.in_proj_qkv = Linear(hidden_size, 2 * keys + values, False, backend)
            self.in_proj_z = Linear(hidden_size, values, False, backend)
            self.in_proj_b = Linear(hidden_size, value_heads, False, backend)
            self.in_proj_a = Linear(hidden_size, value_heads, False, backend)
        self.conv1d = CausalConvolution(2 * keys + values, taps, backend=backend)
        self.dt_bias = nn.Parameter(torch.ones(value_heads))
        self.A_log = nn.Parameter(torch.zeros(value_heads))
        self.recurrence = Operation(f"delta rule (key_size={key_size}, value_size={value_size})", backend)
        self.norm = RMSNorm(value_size, eps, backend)
        self.out_proj = Linear(values, hidden_size, False, backend)
        self._ring = self.conv1d.ring_spec()

    def cache_spec(self) -> CacheSpec:
        return {"conv1d": self._ring, "rule": recurrence_spec(*self._ring)}

    def forward(self, hidden: Tensor, cache: Cache | None = None) -> Tensor:
        """Map `[B, S, hidden_size]` to the same shape."""
        with open_step(cache, hidden) as step:
            mixed, gate, strength, dt = self._project_fused(hidden) if self.fused else self._project(hidden)
            mixed = self.conv1d(mixed, step["conv1d"])
            wide = torch.promote_types(mixed.dtype, torch.float32)
            log_decay = -self.A_log.to(wide).exp() * F.softplus(dt.to(wide) + self.dt_bias.to(wide))
            gates = torch.cat((strength.to(wide).sigmoid(), log_decay), dim=-1)

            output = self.norm(step["rule"].recur(self._checked_call(mixed, gates), self.recurrence)).flatten(
                2
            )
            return self.out_proj(output * (gate.sigmoid() if self.output_gate == "sigmoid" else F.silu(gate)))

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
