"""Qwen2, Qwen3 and their mixture-of-experts forms, and Llama and Mistral, which share the structure.

The language models of Qwen2.5-VL and Qwen3-VL are these too: a text's tokens have one position on all axes.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from layers import SlidingWindowAttention
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.cache.protocol import Cache
from layers.linear import GatedMLP, Linear, project
from layers.moe import MixtureOfExperts, Router
from layers.norm import RMSNorm
from layers.rotary.angles import Angles
from layers.rotary.hf_config import head_size_of
from models.decoder import CausalLM, Decoder, DecoderLayer, Options
from models.families.family import Family
from models.parallel import split_attention


class Variant(NamedTuple):
    """Lists what no config key announces. A string names the key that decides instead."""

    qkv_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    qk_norm: bool = False
    windows: str | None = "layer_types"  # or "all": every layer has the config's sliding_window
    experts: bool = False
    shared_expert: bool = False
    normalize_routing: bool | str = "norm_topk_prob"


VARIANTS = {
    "llama": Variant(mlp_bias="mlp_bias", windows=None),
    "mistral": Variant(qkv_bias=False, output_bias=False, windows="all"),
    "ministral": Variant(qkv_bias=False, output_bias=False),
    "qwen2": Variant(qkv_bias=True, output_bias=False),
    "qwen3": Variant(qk_norm=True),
    "qwen2_moe": Variant(qkv_bias="qkv_bias", output_bias=False, experts=True, shared_expert=True),
    "qwen3_moe": Variant(qk_norm=True, windows="all", experts=True),
    "qwen2_5_vl_text": Variant(qkv_bias=True, output_bias=False),
    "qwen3_vl_text": Variant(qk_norm=True, windows=None),
    "qwen3_vl_moe_text": Variant(qk_norm=True, windows=None, experts=True, normalize_routing=True),
}


def _setting(config: Any, setting: bool | str) -> bool:
    return getattr(config, setting) if isinstance(setting, str) else setting


def window_attention(config: Any, options: Options, window: int | None) -> SlidingWindowAttention:
    return SlidingWindowAttention(
        config.num_attention_heads,
        head_size_of(config),
        window,
        num_kv_heads=config.num_key_value_heads,
        keep_first=options.keep_first,
        dropout=config.attention_dropout or 0.0,
        backend=options.backend,
    )


@replay_safe
class QwenAttention(nn.Module):
    def __init__(self, config: Any, options: Options, window: int | None, variant: Variant) -> None:
        super().__init__()
        backend = options.backend
        heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, head_size_of(config)
        bias = _setting(config, variant.qkv_bias)
        self.q_proj = Linear(config.hidden_size, heads * size, bias, backend)
        self.k_proj = Linear(config.hidden_size, kv_heads * size, bias, backend)
        self.v_proj = Linear(config.hidden_size, kv_heads * size, bias, backend)
        self.o_proj = Linear(heads * size, config.hidden_size, _setting(config, variant.output_bias), backend)
        self.q_norm = RMSNorm(size, config.rms_norm_eps, backend) if variant.qk_norm else None
        self.k_norm = RMSNorm(size, config.rms_norm_eps, backend) if variant.qk_norm else None
        self.attention = window_attention(config, options, window)
        self.head_size = size

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache | None = None) -> Tensor:
        """Map `[B, S, hidden_size]` to the same shape."""
        projected = project(hidden, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = (x.view(*hidden.shape[:2], -1, self.head_size) for x in projected)
        if self.q_norm is not None and self.k_norm is not None:
            query, key = self.q_norm(query), self.k_norm(key)
        query, key, kept_query = angles.apply(query, key)
        output = self.attention(query, key, value, cache=cache, kept_query=kept_query)
        return self.o_proj(output.flatten(2))


def _window(config: Any, index: int) -> int | None:
    windows = VARIANTS[config.model_type].windows
    if windows != "layer_types":
        return None if windows is None else config.sliding_window
    layer_type = config.layer_types[index]
    checks.one_of("a layer type", layer_type, ("full_attention", "sliding_attention"))
    return (
        checks.integer("sliding_window", config.sliding_window) if layer_type == "sliding_attention" else None
    )


def has_experts(config: Any, index: int) -> bool:
    sparse = config.num_experts > 0 and index not in config.mlp_only_layers
    return sparse and (index + 1) % checks.integer("decoder_sparse_step", config.decoder_sparse_step) == 0


def experts(config: Any, options: Options, *, normalize: bool, shared: bool) -> MixtureOfExperts:
    hidden_size, backend = config.hidden_size, options.backend
    gate = Router(
        hidden_size, config.num_experts, config.num_experts_per_tok, normalize=normalize, backend=backend
    )
    always = GatedMLP(hidden_size, config.shared_expert_intermediate_size, False, backend) if shared else None
    return MixtureOfExperts(gate, config.moe_intermediate_size, always, gate_shared=shared)


def _mlp(config: Any, options: Options, index: int) -> nn.Module:
    variant = VARIANTS[config.model_type]
    if variant.experts and has_experts(config, index):
        normalize = _setting(config, variant.normalize_routing)
        return experts(config, options, normalize=normalize, shared=variant.shared_expert)
    bias = _setting(config, variant.mlp_bias)
    return GatedMLP(config.hidden_size, config.intermediate_size, bias, options.backend)


def build(config: Any, options: Options) -> CausalLM:
    layers = []
    for index in range(config.num_hidden_layers):
        attention = QwenAttention(
            config, options, options.window_within(_window(config, index)), VARIANTS[config.model_type]
        )
        layers.append(DecoderLayer(config, options, attention, _mlp(config, options, index)))
    return CausalLM(config, options, Decoder(config, options, layers, options.norm(config)))


def _respell_config(values: dict[str, Any]) -> None:
    if values["model_type"] == "mistral" and "layer_types" in values:
        values["model_type"] = "ministral"  # as AutoConfig.from_pretrained reads it


FAMILY = Family(
    tuple(VARIANTS),
    build,
    respell_config=_respell_config,
    transposed_experts=("qwen3_vl_moe_text",),
    splitters={QwenAttention: split_attention},
)
