"""DeepSeek V2, V3 and R1: latent attention, dense first layers, then routed and shared experts."""

from typing import Any

from torch import nn

from layers._support import checks
from layers.attention.latent import LatentAttention
from layers.linear import GatedMLP
from layers.moe import MixtureOfExperts, Router
from layers.rotary.scaling import yarn_magnitude
from models.decoder import CausalLM, Decoder, DecoderLayer, Options
from models.families.family import Family


def softmax_scale(config: Any) -> float:
    """These models put YaRN's magnitude into the scores of all channels, not only the rotated ones."""
    rope = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return scale
    return scale * yarn_magnitude(rope["factor"], rope["mscale_all_dim"]) ** 2


def attention_settings(config: Any, options: Options) -> dict[str, Any]:
    """Collect the arguments of a `LatentAttention`."""
    sizes = "hidden_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    return {
        **{name: getattr(config, name) for name in sizes},
        "num_heads": config.num_attention_heads,
        "scale": softmax_scale(config),
        "bias": config.attention_bias,
        "window": options.window,
        "keep_first": options.keep_first,
        "dropout": config.attention_dropout or 0.0,
        "backend": options.backend,
    }


def attention(config: Any, options: Options) -> LatentAttention:
    return LatentAttention(**attention_settings(config, options))


def _router(config: Any, options: Options) -> Router:
    v3 = config.model_type != "deepseek_v2"
    if not v3:
        checks.one_of("topk_method", config.topk_method, ("greedy", "group_limited_greedy"))
    grouped = v3 or config.topk_method == "group_limited_greedy"
    return Router(
        config.hidden_size,
        config.n_routed_experts,
        config.num_experts_per_tok,
        normalize=v3 and config.norm_topk_prob,  # transformers' V2 never normalizes, nor does a published one
        sigmoid=v3,
        groups=config.n_group if grouped else 1,
        top_groups=config.topk_group if grouped else 1,
        scale=config.routed_scaling_factor,
        backend=options.backend,
    )


def mlp(config: Any, options: Options, routed: bool) -> nn.Module:
    def dense(inner_size: int) -> GatedMLP:
        bias = config.model_type == "deepseek_v2" and config.mlp_bias
        return GatedMLP(config.hidden_size, inner_size, bias, options.backend)

    if not routed:
        return dense(config.intermediate_size)
    shared = (
        dense(config.moe_intermediate_size * config.n_shared_experts) if config.n_shared_experts else None
    )
    return MixtureOfExperts(_router(config, options), config.moe_intermediate_size, shared)


def build(config: Any, options: Options) -> CausalLM:
    layers = [
        DecoderLayer(
            config,
            options,
            attention(config, options),
            mlp(config, options, index >= config.first_k_dense_replace),
        )
        for index in range(config.num_hidden_layers)
    ]
    return CausalLM(config, options, Decoder(config, options, layers, options.norm(config)))


FAMILY = Family(
    ("deepseek_v2", "deepseek_v3"),
    build,
    sizes=("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    prediction_layers=("deepseek_v3",),
)
