"""DeepSeek-V4.

Every layer attends to a short window, and most also to the compressed past; see `CompressedAttention`. The
residual is several streams, which each block mixes by a doubly stochastic matrix (hyper-connections). The
first layers route each token to experts that a table names for its id.
"""

from typing import Any

import torch
from torch import Tensor, nn

from layers import CompressedAttention, backends
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.activation import sigmoid
from layers.backends.ops import SinkhornCall
from layers.blocks.norm import unit_rms
from layers.cache.protocol import Cache
from layers.linear import project_in_float32
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families.deepseek_chat import V4_TEMPLATE
from models.families.family import Family, Rescale


def _weighted_sum(weights: Tensor, streams: Tensor) -> Tensor:
    return (weights[:, :, None] @ streams.to(weights.dtype))[:, :, 0].to(streams.dtype)


@replay_safe
class HyperConnection(nn.Module):
    """Reads a block's input from the streams `[B, S, N, hidden_size]`.

    It also gives each stream's share of the block's output, and the matrix `[B, S, N, N]` that mixes them.
    """

    def __init__(self, config: Any, options: Options) -> None:
        super().__init__()
        count = config.hc_mult
        self.fn = nn.Parameter(torch.zeros(count * (count + 2), count * config.hidden_size))
        self.base = nn.Parameter(torch.zeros(count * (count + 2)))
        self.scale = nn.Parameter(torch.ones(3))
        self.rounds = checks.integer("hc_sinkhorn_iters", config.hc_sinkhorn_iters, most=1000)
        self.eps, self.norm_eps, self.backend = config.hc_eps, config.rms_norm_eps, options.backend

    def forward(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count, eps = streams.shape[2], self.eps
        normed = unit_rms(streams.flatten(2).float(), self.norm_eps, self.backend)
        logits, sizes = project_in_float32(normed, self.fn, self.backend), [count, count, count * count]
        parts = zip(
            logits.split(sizes, dim=-1), self.scale.float(), self.base.float().split(sizes), strict=True
        )
        read, write, mix = (part * scale + base for part, scale, base in parts)
        mix = backends.run(SinkhornCall(mix.unflatten(-1, (count, count)), self.rounds, eps), self.backend).mT
        read, shares = sigmoid(read, self.backend) + eps, 2 * sigmoid(write, self.backend)[..., None]
        return _weighted_sum(read, streams), shares.to(streams.dtype), mix.to(streams.dtype)


@replay_safe
class HyperHead(nn.Module):
    """Joins the streams after the last layer."""

    def __init__(self, config: Any, options: Options) -> None:
        super().__init__()
        self.hc_fn = nn.Parameter(torch.zeros(config.hc_mult, config.hc_mult * config.hidden_size))
        self.hc_base = nn.Parameter(torch.zeros(config.hc_mult))
        self.hc_scale = nn.Parameter(torch.ones(1))
        self.eps, self.norm_eps, self.backend = config.hc_eps, config.rms_norm_eps, options.backend

    def forward(self, streams: Tensor) -> Tensor:
        normed = unit_rms(streams.flatten(2).float(), self.norm_eps, self.backend)
        logits = project_in_float32(normed, self.hc_fn, self.backend) * self.hc_scale + self.hc_base
        return _weighted_sum(sigmoid(logits, self.backend) + self.eps, streams)


@replay_safe
class V4Layer(nn.Module):
    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        super().__init__()
        self.attn_hc, self.input_layernorm = HyperConnection(config, options), options.norm(config)
        self.self_attn = CompressedAttention.from_config(
            config, index, rotary=rotary, backend=options.backend
        )
        self.ffn_hc, self.post_attention_layernorm = HyperConnection(config, options), options.norm(config)
        self.mlp = options.mlp(config, index)

    def forward(self, streams: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        x, shares, mix = self.attn_hc(streams)
        x = self.self_attn(self.input_layernorm(x), positions=angles, cache=cache)
        streams = torch.addcmul(mix @ streams, shares, x[:, :, None])
        x, shares, mix = self.ffn_hc(streams)
        x = self.mlp(self.post_attention_layernorm(x), token_ids)
        return torch.addcmul(mix @ streams, shares, x[:, :, None])


class V4Decoder(Decoder):
    """Layers that compress rotate by `rotary_emb`, which has the long-context rule, and the others do not."""

    def __init__(self, config: Any, options: Options) -> None:
        far, near = options.rotary_emb(config, "compress"), options.rotary_emb(config, "main")
        layers = [
            V4Layer(config, options, index, near if config.layer_types[index] == "sliding_attention" else far)
            for index in range(config.num_hidden_layers)
        ]
        super().__init__(config, layers, options.norm(config), rotary_emb=far, window_rotary_emb=near)
        self.hc_head, self.streams = HyperHead(config, options), config.hc_mult

    def finish(self, hidden: Tensor) -> Tensor:
        return super().finish(self.hc_head(hidden))


def build(config: Any, options: Options) -> CausalLM:
    options.refuse_window("DeepSeek-V4 has a window of its own, and sees what lies beyond it compressed")
    return CausalLM(config, options, V4Decoder(config, options))


def _rescale_rotary(config: Any, rescale: Rescale) -> None:
    """Stretch the layers that compress, since a window needs no stretching."""
    rule = rescale(config.rope_parameters["compress"])
    # As in the published config, YaRN leaves the amplitude alone.
    config.rope_parameters["compress"] = (
        {"attention_factor": 1.0, **rule} if rule["rope_type"] == "yarn" else rule
    )


# From DeepSeek's own names, in order. Each leaves a name that is already transformers' as it is.
_RENAMES = (
    (r"^(model\.)?embed\.", "embed_tokens."),
    (r"^head\.", "lm_head."),
    (r"\bhc_head_(fn|base|scale)$", r"hc_head.hc_\1"),
    (r"\.hc_(attn|ffn)_(fn|base|scale)$", r".\1_hc.\2"),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"\.self_attn\.indexer\.(compressor\.)?", ".self_attn.compressor.indexer."),
    (r"\.indexer\.weights_proj\.", ".indexer.scorer.weights_proj."),
    (r"(\.self_attn\.(.+\.)?)norm\.", r"\1kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.", r".\1_proj."),
    (r"\.ape$", ".position_bias"),
    (r"\.attn_sink$", ".sinks"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"(_proj)\.scale$", r"\1.weight_scale_inv"),
)

FAMILY = Family(
    ("deepseek_v4",),
    build,
    min_transformers="5.27",
    sizes=(
        "q_lora_rank", "qk_rope_head_dim", "index_n_heads", "index_head_dim", "index_topk", "hc_mult",
        "o_groups", "o_lora_rank",
    ),
    partial_rotary=True,
    rescale_rotary=_rescale_rotary,
    renames=_RENAMES,
    saved_renames=(
        (r"(\.experts\.\d+)\.gate_proj\.", r"\1.w1."),
        (r"(\.experts\.\d+)\.down_proj\.", r"\1.w2."),
        (r"(\.experts\.\d+)\.up_proj\.", r"\1.w3."),
    ),
    keep_dtype=(
        ".sinks", ".position_bias", "_hc.fn", "_hc.base", "_hc.scale", ".hc_fn", ".hc_base", ".hc_scale",
    ),
    never_quantize=(".weights_proj",),
    chat_template=V4_TEMPLATE,
)  # fmt: skip
