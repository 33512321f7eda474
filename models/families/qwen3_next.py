"""Qwen3-Next and Qwen3.5.

Three layers in four do not attend. They follow the gated delta rule, whose memory is one matrix a head, so
only every fourth layer's cache grows with the text. That layer rotates a quarter of each head, and scales its
output by a gate that comes out of the query projection. The norms store their weights as the difference
from 1. Qwen3.5 is the same network, with the delta rule's input projections laid out another way.
"""

from typing import Any

from torch import Tensor, nn

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.cache.protocol import Cache
from layers.gated_delta import GatedDeltaNet
from layers.linear import GatedMLP, Linear, project
from layers.norm import RMSNorm
from layers.rotary.angles import Angles
from models.decoder import CausalLM, Decoder, Options
from models.families import qwen
from models.families.family import Family
from models.parallel import split_attention


def centered_norm(size: int, config: Any, options: Options) -> RMSNorm:
    return RMSNorm(size, config.rms_norm_eps, options.backend, centered=True)


@replay_safe
class GatedAttention(nn.Module):
    def __init__(self, config: Any, options: Options, attention: Any) -> None:
        """Build the projections around `attention`, which weighs the values."""
        super().__init__()
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        bias, backend = config.attention_bias, options.backend
        self.q_proj = Linear(config.hidden_size, heads * 2 * size, bias, backend)  # each query, then its gate
        self.k_proj = Linear(config.hidden_size, kv_heads * size, bias, backend)
        self.v_proj = Linear(config.hidden_size, kv_heads * size, bias, backend)
        self.o_proj = Linear(heads * size, config.hidden_size, bias, backend)
        self.q_norm, self.k_norm = centered_norm(size, config, options), centered_norm(size, config, options)
        self.attention, self.head_size = attention, size

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache | None = None) -> Tensor:
        """Map `[B, S, hidden_size]` to the same shape."""
        query, key, value = project(hidden, self.q_proj, self.k_proj, self.v_proj)
        query, gate = query.unflatten(-1, (-1, 2, self.head_size)).unbind(dim=3)
        key, value = (x.unflatten(-1, (-1, self.head_size)) for x in (key, value))
        output = self.attend(hidden, self.q_norm(query), self.k_norm(key), value, angles, cache)
        return self.o_proj((output * gate.sigmoid()).flatten(2))

    def attend(
        self, hidden: Tensor, query: Tensor, key: Tensor, value: Tensor, angles: Angles, cache: Cache | None
    ) -> Tensor:
        query, key, kept_query = angles.apply(query, key)
        return self.attention(query, key, value, cache=cache, kept_query=kept_query)


def delta_rule(config: Any, options: Options, output_gate: str = "silu") -> GatedDeltaNet:
    return GatedDeltaNet(
        config.hidden_size,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_heads=config.linear_num_value_heads,
        value_size=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
        fused=config.model_type == "qwen3_next",
        output_gate=output_gate,
        backend=options.backend,
    )


def _mlp(config: Any, options: Options, index: int) -> nn.Module:
    if config.model_type == "qwen3_5_moe_text":
        return qwen.experts(config, options, normalize=True, shared=True)
    if config.model_type == "qwen3_next" and qwen.has_experts(config, index):
        return qwen.experts(config, options, normalize=config.norm_topk_prob, shared=True)
    return GatedMLP(config.hidden_size, config.intermediate_size, False, options.backend)


@replay_safe
class HybridLayer(nn.Module):
    rate = None

    def __init__(self, config: Any, options: Options, index: int) -> None:
        super().__init__()
        checks.one_of("a layer type", config.layer_types[index], ("linear_attention", "full_attention"))
        self.attends = config.layer_types[index] == "full_attention"
        self.window = options.window if self.attends else None
        self.input_layernorm = centered_norm(config.hidden_size, config, options)
        if self.attends:
            attention = qwen.window_attention(config, options, self.window)
            self.self_attn = GatedAttention(config, options, attention)
        else:
            self.linear_attn = delta_rule(config, options)
        self.post_attention_layernorm = centered_norm(config.hidden_size, config, options)
        self.mlp = _mlp(config, options, index)

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        x = self.input_layernorm(hidden)
        hidden = hidden + (self.self_attn(x, angles, cache) if self.attends else self.linear_attn(x, cache))
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def build(config: Any, options: Options) -> CausalLM:
    layers = [HybridLayer(config, options, index) for index in range(config.num_hidden_layers)]
    norm = centered_norm(config.hidden_size, config, options)
    return CausalLM(config, options, Decoder(config, options, layers, norm))


def _respell_config(values: dict[str, Any]) -> None:
    """Early releases of transformers 5 save their default share at the top level, beside the one they use."""
    rope = values.get("rope_parameters")
    if (
        isinstance(rope, dict)
        and "partial_rotary_factor" in rope
        and values.get("partial_rotary_factor") == 0.25
    ):
        del values["partial_rotary_factor"]


FAMILY = Family(
    ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
    build,
    sizes=(
        "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim",
        "full_attention_interval",
    ),
    respell_config=_respell_config,
    partial_rotary=True,
    keep_dtype=(".A_log", ".dt_bias"),  # rounding would change how long a memory lasts
    never_quantize=(".in_proj_a", ".in_proj_b", ".in_proj_ba"),
    splitters={GatedAttention: split_attention},
)  # fmt: skip
