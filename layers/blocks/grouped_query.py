"""Grouped-query attention, as in Llama, Mistral and Qwen2 to Qwen3.5."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.activation import sigmoid
from layers.attention.sliding_window import SlidingWindowAttention
from layers.blocks.base import Device, building
from layers.blocks.configs import HYBRID, PLAIN, LayerConfig
from layers.blocks.mixer import Mixer, head_size_for, rotary_or_default
from layers.blocks.norm import RMSNorm
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec
from layers.cached_layer import cache_spec_of
from layers.linear import Linear, project
from layers.rotary.angles import Angles, AngleSpec
from layers.rotary.base import RotaryBase
from layers.rotary.hf_config import head_size_of
from layers.settings import flag, not_negative


@replay_safe
class GroupedQueryAttention(Mixer):
    """Attends causally, with each key and value head shared by a group of query heads.

    Args:
        num_kv_heads: Must divide `num_heads`, which is its default.
        head_size: Defaults to that of `rotary`, or else to `hidden_size // num_heads`.
        window: How many tokens a query sees, its own included. None is full attention.
        keep_first: Also keeps this many first tokens visible, as if they stood just before the window.
        rotary: Defaults to an `AscendRotaryEmbedding`. Many blocks may share one.
        qk_norm: Applies an `RMSNorm` to each query and key head, with `eps` and `centered_norm`.
        output_gate: Scales the output by a sigmoid, whose logits `q_proj` gives after each query.
        dropout: The probability of dropping an attention weight, in training mode.
    """

    _fixed = (*Mixer._fixed, "head_size", "output_gate", "window")

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_size: int | None = None,
        window: int | None = None,
        keep_first: int = 0,
        rotary: RotaryBase | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        centered_norm: bool = False,
        eps: float = 1e-6,
        output_gate: bool = False,
        dropout: float = 0.0,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size)
        size = head_size_for(
            rotary, hidden_size // checks.integer("num_heads", num_heads), "head_size", head_size
        )
        self.head_size, self.output_gate = size, flag("output_gate", output_gate)
        qkv_bias, qk_norm = flag("qkv_bias", qkv_bias), flag("qk_norm", qk_norm)
        norm = partial(RMSNorm, size, not_negative("eps", eps), centered=flag("centered_norm", centered_norm))
        attention = SlidingWindowAttention(
            num_heads, size, window, num_kv_heads=num_kv_heads, keep_first=keep_first, dropout=dropout,
            backend=backend,
        )  # fmt: skip
        queries, keys = num_heads * size, attention.num_kv_heads * size
        with building(self, device, dtype):
            self.q_proj = Linear(hidden_size, 2 * queries if output_gate else queries, qkv_bias, backend)
            self.k_proj = Linear(hidden_size, keys, qkv_bias, backend)
            self.v_proj = Linear(hidden_size, keys, qkv_bias, backend)
            self.o_proj = Linear(queries, hidden_size, flag("output_bias", output_bias), backend)
            self.q_norm = norm(backend=backend) if qk_norm else None
            self.k_norm = norm(backend=backend) if qk_norm else None
            self.rotary = rotary_or_default(rotary, size, "head_size", backend)
        self.attention = attention

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build a layer's attention. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx, PLAIN | HYBRID)
        if layer.config.model_type in HYBRID:
            layer.layer_type("full_attention")
        return cls(**grouped_query_arguments(layer) | layer.attention_options(options))

    @property
    def window(self) -> int | None:
        return self.attention.window

    def cache_spec(self) -> CacheSpec:
        return cache_spec_of(self.attention)

    def angle_spec(self) -> AngleSpec:
        return AngleSpec.keeping(self.attention.window, self.attention.keep_first)

    def mix(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        projected = project(hidden, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (x.unflatten(-1, (-1, self.head_size)) for x in projected)
        if self.output_gate:
            query, gate = query.unflatten(2, (-1, 2)).unbind(dim=3)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        output = self.attend(hidden, query, key, value, angles, step)
        if self.output_gate:
            output = output * sigmoid(gate, self.attention.backend)
        return self.o_proj(output.flatten(2))

    def attend(
        self, hidden: Tensor, query: Tensor, key: Tensor, value: Tensor, angles: Angles, step: OpenStep
    ) -> Tensor:
        """Rotate and attend heads `[B, S, N, D]`. A subclass may choose its keys from `hidden`."""
        query, key, kept_query = angles.apply(query, key)
        return self.attention(query, key, value, cache=step, kept_query=kept_query)


def grouped_query_arguments(layer: LayerConfig) -> dict[str, Any]:
    config, variant = layer.config, layer.variant
    return {
        "hidden_size": config.hidden_size,
        "num_heads": config.num_attention_heads,
        "num_kv_heads": config.num_key_value_heads,
        "head_size": head_size_of(config),
        "window": layer.window(),
        "qkv_bias": layer.setting("qkv_bias"),
        "output_bias": layer.setting("output_bias"),
        "qk_norm": variant.qk_norm,
        "centered_norm": variant.centered_norm,
        "eps": config.rms_norm_eps,
        "output_gate": variant.output_gate,
    }
