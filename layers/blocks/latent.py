"""Multi-head latent attention, as in DeepSeek V2 and V3."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from layers import backends
from layers._support import checks
from layers._support.fast_path import is_plain, replay_safe
from layers.attention.sliding_window import SlidingWindowAttention
from layers.backends.ops import HeadMatrices, HeadProductCall, Kept, Keys
from layers.backends.ops.attention import span_of
from layers.blocks.base import Device, building, size_or
from layers.blocks.configs import LayerConfig
from layers.blocks.mixer import Mixer, head_size_for, rotary_or_default
from layers.blocks.norm import RMSNorm
from layers.cache.paged_kv import ExternalStep
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec, KVSpec
from layers.linear import Linear, project
from layers.quantization.tensor import WEIGHT_TYPES
from layers.rotary.angles import Angles, AngleSpec
from layers.rotary.base import RotaryBase
from layers.rotary.scaling import yarn_magnitude
from layers.settings import flag

_LATENT_EPS = 1e-6  # fixed in the published models, whatever their rms_norm_eps


class Projected(NamedTuple):
    nope: Tensor  # [B, S, N, nope]: the part of each query that is not rotated
    rotated: Tensor
    kept_rotated: Tensor | None
    latent: Tensor  # [B, S, 1, rank + rotary]
    low_rank: Tensor  # what the queries were expanded from


@replay_safe
class LatentAttention(Mixer):
    """Every head's keys and values are linear in one latent per token, which is all that the cache holds.

    Many queries at once expand the latents into heads. A few attend to the latents directly, with the
    key expansion absorbed into the queries and the value expansion applied to the output.

    Args:
        kv_lora_rank: The size of the latent.
        q_lora_rank: The size from which the queries are expanded. None projects them directly.
        qk_nope_head_dim: The channels of a query or key that are not rotated. Like `v_head_dim`, it defaults
            to `hidden_size // num_heads`.
        qk_rope_head_dim: The rotated channels, whose key all heads share. It defaults to the head size of
            `rotary`, or else to half of `hidden_size // num_heads`.
        scale: Multiplies the scores. It defaults to one over the root of a query's size.
        window: With `keep_first`, `rotary` and `dropout`, it is as in `GroupedQueryAttention`.
    """

    _fixed = (*Mixer._fixed, "rank", "nope_size", "rotary_size", "value_size", "compresses_queries", "window")

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        kv_lora_rank: int,
        q_lora_rank: int | None = None,
        qk_nope_head_dim: int | None = None,
        qk_rope_head_dim: int | None = None,
        v_head_dim: int | None = None,
        rotary: RotaryBase | None = None,
        scale: float | None = None,
        bias: bool = False,
        window: int | None = None,
        keep_first: int = 0,
        dropout: float = 0.0,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size)
        share, bias = hidden_size // checks.integer("num_heads", num_heads), flag("bias", bias)
        self.rank = rank = checks.integer("kv_lora_rank", kv_lora_rank)
        self.nope_size = nope = size_or(share, "qk_nope_head_dim", qk_nope_head_dim)
        self.rotary_size = rope = head_size_for(
            rotary, max(2, share // 4 * 2), "qk_rope_head_dim", qk_rope_head_dim
        )
        self.value_size = size_or(share, "v_head_dim", v_head_dim)
        self.compresses_queries = q_lora_rank is not None
        with building(self, device, dtype):
            if q_lora_rank is None:
                self.q_proj = Linear(hidden_size, num_heads * (nope + rope), False, backend)
            else:
                self.q_a_proj = Linear(hidden_size, checks.integer("q_lora_rank", q_lora_rank), bias, backend)
                self.q_a_layernorm = RMSNorm(q_lora_rank, _LATENT_EPS, backend=backend)
                self.q_b_proj = Linear(q_lora_rank, num_heads * (nope + rope), False, backend)
            self.kv_a_proj_with_mqa = Linear(hidden_size, rank + rope, bias, backend)
            self.kv_a_layernorm = RMSNorm(rank, _LATENT_EPS, backend=backend)
            self.kv_b_proj = Linear(rank, num_heads * (nope + self.value_size), False, backend)
            self.o_proj = Linear(num_heads * self.value_size, hidden_size, bias, backend)
            self.rotary = rotary_or_default(rotary, rope, "qk_rope_head_dim", backend)
        shared: dict[str, Any] = {
            "scale": (nope + rope) ** -0.5 if scale is None else scale,
            "keep_first": keep_first,
            "dropout": dropout,
            "backend": backend,
        }
        self.attention = SlidingWindowAttention(num_heads, nope + rope, window, **shared)
        self.absorbed = SlidingWindowAttention(num_heads, rank + rope, window, num_kv_heads=1, **shared)

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build a layer's attention. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx, ("deepseek_v2", "deepseek_v3"))
        return cls(**latent_arguments(layer.config) | layer.attention_options(options))

    @property
    def window(self) -> int | None:
        return self.attention.window

    def cache_spec(self) -> CacheSpec:
        return {"kv": KVSpec(self.absorbed.backend, self.absorbed.retention(), values_in_keys=True)}

    def angle_spec(self) -> AngleSpec:
        return AngleSpec.keeping(self.attention.window, self.attention.keep_first)

    def mix(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        return self.attend_to_all(self.project(hidden, angles), step)

    def project(self, hidden: Tensor, angles: Angles) -> Projected:
        low_rank = hidden
        if self.compresses_queries:
            low_rank, latent = project(hidden, self.q_a_proj, self.kv_a_proj_with_mqa)
            low_rank = self.q_a_layernorm(low_rank)
            query = self.q_b_proj(low_rank)
        else:
            query, latent = project(hidden, self.q_proj, self.kv_a_proj_with_mqa)
        query = query.unflatten(-1, (-1, self.nope_size + self.rotary_size))
        nope, rotated = query.split([self.nope_size, self.rotary_size], dim=-1)
        latent, rotated_key = latent[:, :, None].split([self.rank, self.rotary_size], dim=-1)
        rotated, rotated_key, kept_rotated = angles.apply(rotated, rotated_key)
        latent = torch.cat((self.kv_a_layernorm(latent), rotated_key), dim=-1)
        return Projected(nope, rotated, kept_rotated, latent, low_rank)

    def attend_to_all(self, projected: Projected, step: OpenStep) -> Tensor:
        nope, rotated, kept_rotated, latent, _ = projected
        self._check_agreement("absorbed", "window", "scale", "causal", "softcap", "keep_first", "dropout")
        backend, absorb = self.absorbed.backend, self._should_absorb(latent, step)
        if absorb:
            to_keys, to_values = self.expansions(nope.shape[2])
            nope = backends.run(HeadProductCall(nope, to_keys), backend)
        query = torch.cat((nope, rotated), dim=-1)
        kept_query = None if kept_rotated is None else torch.cat((nope, kept_rotated), dim=-1)
        if absorb:
            output = self.absorbed(query, latent, latent[..., : self.rank], cache=step, kept_query=kept_query)
            output = backends.run(HeadProductCall(output, to_values), backend)
        elif step.owner is None:
            output = self.attention(query, *self.expand(latent), cache=step, kept_query=kept_query)
        else:
            output = self._attend_expanded(query, kept_query, latent, step)
        return self.o_proj(output.flatten(2))

    def _check_agreement(self, other: str, *names: str) -> None:
        """A setting that only `attention` or the `other` layer got would hold for some steps alone."""
        expanded, layer = self.attention, getattr(self, other)
        for name in names:
            first, second = getattr(expanded, name), getattr(layer, name)
            if first != second:
                raise ValueError(
                    f"attention.{name} and {other}.{name} must be equal, got {first} and {second}"
                )
        if expanded.alibi_slopes is not None or self.absorbed.alibi_slopes is not None:
            raise ValueError("latent attention takes no alibi_slopes; expected None on both of its layers")

    def can_absorb(self) -> bool:
        """Absorbing reads the weight instead of calling its module, which a hook or an adapter would miss."""
        linear = self.kv_b_proj
        return is_plain(linear, Linear) and linear.bias is None and type(linear.weight) in WEIGHT_TYPES

    def _should_absorb(self, latent: Tensor, step: OpenStep) -> bool:
        if not self.can_absorb():
            return False
        # Multiplications per head and cached token: to attend in the wider space, and to expand instead.
        queries, rows = latent.shape[0] * latent.shape[1], step.rows()
        expanded_size = self.nope_size + self.value_size
        cheaper = queries * (2 * self.rank - expanded_size) < rows * self.rank * expanded_size
        return queries == rows or (cheaper and step["kv"].has_tokens())

    def expansions(self, heads: int) -> tuple[HeadMatrices, HeadMatrices]:
        """Return the parts of `kv_b_proj` that are absorbed into the queries and into the output."""
        weight, shape = self.kv_b_proj.weight, (heads * (self.nope_size + self.value_size), self.rank)
        if weight.shape != shape:
            raise ValueError(f"the weight of kv_b_proj must be {list(shape)}, got {list(weight.shape)}")
        nope, value = self.nope_size, self.value_size
        return HeadMatrices(weight, 0, nope, False), HeadMatrices(weight, nope, value, True)

    def expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Expand latents `[B, S, 1, rank + rotary]` into the keys and the values of every head."""
        compressed, rotated = latents.split([self.rank, self.rotary_size], dim=-1)
        heads = self.kv_b_proj(compressed[:, :, 0]).unflatten(-1, (-1, self.nope_size + self.value_size))
        nope, value = heads.split([self.nope_size, self.value_size], dim=-1)
        return torch.cat((nope, rotated.expand(*nope.shape[:3], -1)), dim=-1), value

    def _attend_expanded(
        self, query: Tensor, kept_query: Tensor | None, latent: Tensor, step: OpenStep
    ) -> Tensor:
        layer = self.attention
        keys = step["kv"].append(latent, latent[..., : self.rank], layer.retention(), layer.backend)
        if keys.paging is not None:
            keys = keys.last(span_of(keys.paging, query.shape[1], layer.window, keys.paging.slots))
        kept = keys.kept and keys.kept.in_order()
        if kept is not None:
            kept = Kept(*self.expand(kept.key.to(query.dtype)), kept.positions)
        expanded = Keys(*self.expand(keys.key.to(query.dtype)), keys.mask, keys.paging, kept)
        found = ExternalStep(step, query.shape[:2], lambda _: expanded, writes=False)
        return layer(query, None, None, cache=found, kept_query=kept_query)


def softmax_scale(config: Any) -> float:
    """These models put YaRN's magnitude into the scores of all channels, not only the rotated ones."""
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2


def latent_arguments(config: Any) -> dict[str, Any]:
    sizes = "hidden_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    return {
        **{name: getattr(config, name) for name in sizes},
        "num_heads": config.num_attention_heads,
        "scale": softmax_scale(config),
        "bias": bool(config.attention_bias),
    }
