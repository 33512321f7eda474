"""DeepSeek-V4.

Every layer attends to a short window, with sinks. All heads share one key, which is also the value, so the
rotation that its last channels got is undone on the output. What lies beyond the window is compressed: a
learned softmax pools each group of tokens into one more such key. In a heavily compressed layer a query sees
every finished group; in a sparse one the groups are small and overlap, and an indexer chooses among them.
The residual is several streams, which each block mixes by a doubly stochastic matrix (hyper-connections).
The first layers route each token to experts that a table names for its id.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers import backends
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.attention.sparse import Groups, Selector, SparseAttention, stored_keys
from layers.backends.ops import Keys, SinkhornCall
from layers.cache.protocol import Cache, OpenStep, open_step
from layers.cache.spec import CacheSpec, KVSpec, Retention, RingSpec
from layers.cached_layer import CachedLayer, cache_spec_of
from layers.indices import IndexHolder, check_range
from layers.linear import GatedMLP, GroupedLinear, Linear, project, project_in_float32
from layers.moe import MixtureOfExperts
from layers.norm import RMSNorm, unit_rms
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families.family import Family, Rescale
from models.parallel import ShardPlan

_SPARSE = "compressed_sparse_attention"
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
    "sigmoid": torch.sigmoid,
}


def _rate(config: Any, index: int) -> int | None:
    """Return the tokens in a group, or None for a layer that has only its window."""
    layer_type = config.layer_types[index]
    if layer_type == "sliding_attention":
        return None
    return checks.integer(
        f"the compress rate of {layer_type}", config.compress_rates.get(layer_type), most=2**16
    )


@replay_safe
class Pooling(CachedLayer):
    """Makes one key of each group. With `overlap`, a token gives one half to the next group, too."""

    def __init__(self, config: Any, options: Options, size: int, rate: int, overlap: bool) -> None:
        super().__init__()
        self.rate, self.overlap, self.backend = rate, overlap, options.backend
        width = 2 * size if overlap else size
        self.kv_proj = Linear(config.hidden_size, width, False, options.backend)
        self.gate_proj = Linear(config.hidden_size, width, False, options.backend)
        self.position_bias = nn.Parameter(torch.zeros(rate, width))
        self.kv_norm = RMSNorm(size, config.rms_norm_eps, options.backend)

    def cache_spec(self) -> CacheSpec:
        ring = RingSpec(self.backend, 2 * self.rate if self.overlap else self.rate)
        keys = KVSpec(self.backend, Retention(rate=self.rate), values_in_keys=True)
        return {"values": ring, "logits": ring, "keys": keys}

    def pool(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Keys:
        groups = Groups(self.rate, step.places(hidden, self.rate))
        values, logits = project(hidden, self.kv_proj, self.gate_proj)
        histories = step["values"].remember(values), step["logits"].remember(logits)
        values, logits = (groups.members(history) for history in histories)
        logits = logits.float() + self.position_bias
        if self.overlap:
            half = values.shape[-1] // 2
            earlier, earlier_logits = (groups.members(history, back=1) for history in histories)
            is_first = (groups.places.positions == 0)[..., None, None]
            earlier_logits = (earlier_logits.float() + self.position_bias).masked_fill(is_first, -torch.inf)
            values = torch.cat((earlier[..., :half], values[..., half:]), dim=2)
            logits = torch.cat((earlier_logits[..., :half], logits[..., half:]), dim=2)
        pooled = (values * logits.softmax(dim=2)).sum(dim=2, keepdim=True).to(values.dtype)
        key = angles.rotate(self.kv_norm(pooled), groups=True)
        return stored_keys(key, key, step["keys"])


@replay_safe
class GroupIndexer(Pooling):
    """Pools small keys of its own, and gives the numbers of each query's best groups, `[B, S, K]`."""

    def __init__(self, config: Any, options: Options, rate: int) -> None:
        heads, self.head_size, backend = config.index_n_heads, config.index_head_dim, options.backend
        super().__init__(config, options, self.head_size, rate, overlap=True)
        self.q_b_proj = Linear(config.q_lora_rank, heads * self.head_size, False, backend)
        self.scorer = nn.ModuleDict({"weights_proj": Linear(config.hidden_size, heads, False, backend)})
        self.selector = Selector(config.index_topk, backend)

    def forward(self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        query = angles.rotate(self.q_b_proj(low_rank).unflatten(-1, (-1, self.head_size)))
        keys, places = self.pool(hidden, angles, step), step.places(hidden)
        return self.selector.choose(query, self.scorer["weights_proj"](hidden), keys, places, self.rate)


@replay_safe
class Compressor(Pooling):
    """Gives the distant keys, and each query's choice among them, which is None for all."""

    def __init__(self, config: Any, options: Options, rate: int, sparse: bool) -> None:
        super().__init__(config, options, config.head_dim, rate, overlap=sparse)
        self.indexer = GroupIndexer(config, options, rate) if sparse else None

    def cache_spec(self) -> CacheSpec:
        own = super().cache_spec()
        return own if self.indexer is None else {**own, "indexer": cache_spec_of(self.indexer)}

    def forward(
        self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep
    ) -> tuple[Keys, Tensor | None]:
        chosen = None if self.indexer is None else self.indexer(hidden, low_rank, angles, step["indexer"])
        return self.pool(hidden, angles, step), chosen


@replay_safe
class CompressedAttention(CachedLayer):
    _takes_masks = False

    def __init__(self, config: Any, options: Options, index: int) -> None:
        super().__init__()
        heads, size, groups = config.num_attention_heads, config.head_dim, config.o_groups
        if heads % groups:
            raise ValueError(f"o_groups must divide the {heads} attention heads, got {groups}")
        self.head_size, self.groups, self.eps = size, groups, config.rms_norm_eps
        backend, rate = options.backend, _rate(config, index)
        self.q_a_proj = Linear(config.hidden_size, config.q_lora_rank, False, backend)
        self.q_a_norm = RMSNorm(config.q_lora_rank, self.eps, backend)
        self.q_b_proj = Linear(config.q_lora_rank, heads * size, False, backend)
        self.kv_proj = Linear(config.hidden_size, size, False, backend)
        self.kv_norm = RMSNorm(size, self.eps, backend)
        self.sinks = nn.Parameter(torch.zeros(heads))
        self.o_a_proj = GroupedLinear(groups, heads // groups * size, config.o_lora_rank, backend)
        self.o_b_proj = Linear(groups * config.o_lora_rank, config.hidden_size, False, backend)
        sparse = config.layer_types[index] == _SPARSE
        self.compressor = None if rate is None else Compressor(config, options, rate, sparse)
        self.attention = SparseAttention(
            heads,
            1,
            size**-0.5,
            window=checks.integer("sliding_window", config.sliding_window),
            rate=rate or 1,
            dropout=config.attention_dropout or 0.0,
            backend=backend,
        )

    def cache_spec(self) -> CacheSpec:
        spec = {"kv": KVSpec(self.attention.backend, Retention(self.attention.window), values_in_keys=True)}
        return spec if self.compressor is None else {**spec, "compressor": cache_spec_of(self.compressor)}

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache | None = None) -> Tensor:
        """Map `[B, S, hidden_size]` to the same shape."""
        with open_step(cache, hidden) as step:
            low_rank, key = project(hidden, self.q_a_proj, self.kv_proj)
            low_rank = self.q_a_norm(low_rank)
            query = self.q_b_proj(low_rank).unflatten(-1, (-1, self.head_size))
            query = unit_rms(query, self.eps, self.attention.backend)
            query, key, _ = angles.apply(query, self.kv_norm(key)[:, :, None])

            near = stored_keys(key, key, step["kv"])
            if self.compressor is None:
                keys, chosen = near, hidden.new_full((*hidden.shape[:2], 1), -1, dtype=torch.int32)
            else:
                keys, chosen = self.compressor(hidden, low_rank, angles, step["compressor"])
            output = self.attention.attend(query, keys, step.places(hidden), chosen, near, self.sinks)
            output = angles.rotate(output, back=True).reshape(*hidden.shape[:2], self.groups, -1)
            return self.o_b_proj(self.o_a_proj(output).flatten(2))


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
        shares = 2 * write.sigmoid()[..., None]
        return _weighted_sum(read.sigmoid() + eps, streams), shares.to(streams.dtype), mix.to(streams.dtype)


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
        return _weighted_sum(logits.sigmoid() + self.eps, streams)


@replay_safe
class V4Router(IndexHolder):
    """Chooses by score and bias, or if it is `hashed` by the token's id. The weights are the scores alone."""

    tid2eid: Tensor | None
    e_score_correction_bias: Tensor | None

    def __init__(self, config: Any, options: Options, hashed: bool) -> None:
        super().__init__()
        experts = config.n_routed_experts
        checks.one_of("scoring_func", config.scoring_func, _SCORES)
        self.top_k = checks.integer("num_experts_per_tok", config.num_experts_per_tok, most=experts)
        self.scoring, self.scale = config.scoring_func, config.routed_scaling_factor
        self.backend = options.backend
        self.weight = nn.Parameter(torch.zeros(experts, config.hidden_size))
        self.register_buffer("tid2eid", torch.zeros(config.vocab_size, self.top_k).long() if hashed else None)
        self.register_buffer("e_score_correction_bias", None if hashed else torch.zeros(experts))

    def check_indices(self, buffers: Mapping[str, Tensor], prefix: str) -> None:
        if "tid2eid" in buffers:
            check_range(f"{prefix}tid2eid", buffers["tid2eid"], 0, len(self.weight) - 1)

    def forward(self, tokens: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        scores = _SCORES[self.scoring](project_in_float32(tokens, self.weight, self.backend))
        if self.tid2eid is None:
            chosen = scores.add(self.e_score_correction_bias).topk(self.top_k).indices  # type: ignore[arg-type]
        else:
            chosen = self.tid2eid[token_ids.flatten()]
        weights = scores.gather(1, chosen)
        return weights * (self.scale / (weights.sum(dim=1, keepdim=True) + 1e-20)), chosen


@replay_safe
class V4Layer(nn.Module):
    def __init__(self, config: Any, options: Options, index: int) -> None:
        super().__init__()
        self.attn_hc, self.input_layernorm = HyperConnection(config, options), options.norm(config)
        self.self_attn = CompressedAttention(config, options, index)
        self.ffn_hc, self.post_attention_layernorm = HyperConnection(config, options), options.norm(config)
        inner_size, limit = config.moe_intermediate_size, checks.positive("swiglu_limit", config.swiglu_limit)
        gate = V4Router(config, options, hashed=config.mlp_layer_types[index] == "hash_moe")
        shared = GatedMLP(config.hidden_size, inner_size, config.mlp_bias, options.backend, limit)
        self.mlp = MixtureOfExperts(gate, inner_size, shared, limit=limit)
        self.window, self.rate = config.sliding_window, _rate(config, index)

    def forward(self, streams: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        x, shares, mix = self.attn_hc(streams)
        x = self.self_attn(self.input_layernorm(x), angles, cache)
        streams = torch.addcmul(mix @ streams, shares, x[:, :, None])
        x, shares, mix = self.ffn_hc(streams)
        x = self.mlp(self.post_attention_layernorm(x), token_ids)
        return torch.addcmul(mix @ streams, shares, x[:, :, None])


class V4Decoder(Decoder):
    """Layers that compress rotate by `rotary_emb`, which has the long-context rule, and the others do not."""

    def __init__(self, config: Any, options: Options) -> None:
        layers = [V4Layer(config, options, index) for index in range(config.num_hidden_layers)]
        super().__init__(config, options, layers, options.norm(config), rotary_block="compress")
        self.window_rotary_emb = options.rotary.from_config(
            config, layer_type="main", backend=options.backend
        )
        self.hc_head, self.streams = HyperHead(config, options), config.hc_mult
        self.check_steady()

    def rotary_for(self, rate: int | None) -> RotaryBase:
        return self.window_rotary_emb if rate is None else self.rotary_emb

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


def _split(plan: ShardPlan, block: CompressedAttention) -> None:
    plan.split_heads(block.attention)
    block.groups = plan.share("output groups", block.groups)
    plan.split_outputs(block.q_b_proj)
    plan.split_rows(block, "sinks")
    plan.split_rows(block.o_a_proj, "weight")
    plan.split_inputs(block.o_b_proj)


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
    keep_dtype=(
        ".sinks", ".position_bias", "_hc.fn", "_hc.base", "_hc.scale", ".hc_fn", ".hc_base", ".hc_scale",
    ),
    never_quantize=(".weights_proj",),
    splitters={CompressedAttention: _split},
)  # fmt: skip
