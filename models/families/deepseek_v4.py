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
from layers.attention.sparse import Groups, Selector, SparseAttention, held, places_of
from layers.backends.ops import Keys, SinkhornCall
from layers.cache.manager import Step
from layers.cache.step_metadata import history_of
from layers.cache.storage import Grouped, Kind, Needs, Storage, ring_of
from layers.indices import IndexHolder, check_range
from layers.linear import GatedMLP, GroupedLinear, Linear, project, project_in_float32
from layers.moe import MixtureOfExperts
from layers.norm import RMSNorm, unit_rms
from models.context import Context
from models.decoder import CausalLM, Decoder, Options

_SPARSE = "compressed_sparse_attention"
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sqrtsoftplus": lambda logits: F.softplus(logits).sqrt(),
    "sigmoid": torch.sigmoid,
}


def _rate(config: Any, index: int) -> int | None:
    """Tokens in a group. None for a layer that has only its window."""
    kind = config.layer_types[index]
    if kind == "sliding_attention":
        return None
    return checks.integer(f"the compress rate of {kind}", config.compress_rates.get(kind), most=2**16)


@replay_safe
class Pooling(nn.Module):
    """Makes one key of each group. With `overlap`, a token gives one half to the next group, too."""

    def __init__(self, config: Any, options: Options, size: int, rate: int, overlap: bool) -> None:
        super().__init__()
        self.rate, self.overlap, self.backend = rate, overlap, options.backend
        width = 2 * size if overlap else size
        self.kv_proj = Linear(config.hidden_size, width, False, options.backend)
        self.gate_proj = Linear(config.hidden_size, width, False, options.backend)
        self.position_bias = nn.Parameter(torch.zeros(rate, width))
        self.kv_norm = RMSNorm(size, config.rms_norm_eps, options.backend)

    def pooling_needs(self, dtype: torch.dtype | None) -> Needs:
        ring = ring_of(2 * self.rate if self.overlap else self.rate, self.backend)
        return ring, ring, Storage(Grouped(self.rate), dtype, True, self.backend)

    def pool(self, hidden: Tensor, context: Context, cache: Any) -> Keys:
        *rings, entries = cache or (None, None, None)
        groups = Groups.of(hidden, self.rate, entries)
        histories = list(map(history_of, project(hidden, self.kv_proj, self.gate_proj), rings))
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
        key = context.turn_groups(self.kv_norm(pooled))
        return held(key, key, entries)


@replay_safe
class GroupIndexer(Pooling):
    """Pools small keys of its own, and gives the numbers of each query's best groups, `[B, S, K]`."""

    def __init__(self, config: Any, options: Options, rate: int) -> None:
        heads, self.head_size, backend = config.index_n_heads, config.index_head_dim, options.backend
        super().__init__(config, options, self.head_size, rate, overlap=True)
        self.q_b_proj = Linear(config.q_lora_rank, heads * self.head_size, False, backend)
        self.scorer = nn.ModuleDict({"weights_proj": Linear(config.hidden_size, heads, False, backend)})
        self.selector = Selector(config.index_topk, backend)

    def forward(self, hidden: Tensor, low_rank: Tensor, context: Context, cache: Any) -> Tensor:
        query = context.angles.turn(self.q_b_proj(low_rank).unflatten(-1, (-1, self.head_size)))
        keys, places = self.pool(hidden, context, cache), places_of(hidden, cache and cache[0])
        return self.selector.choose(query, self.scorer["weights_proj"](hidden), keys, places, self.rate)


@replay_safe
class Compressor(Pooling):
    """Gives the distant keys, and each query's choice among them, which is None for all."""

    def __init__(self, config: Any, options: Options, rate: int, sparse: bool) -> None:
        super().__init__(config, options, config.head_dim, rate, overlap=sparse)
        self.indexer = GroupIndexer(config, options, rate) if sparse else None

    def forward(
        self, hidden: Tensor, low_rank: Tensor, context: Context, cache: Any
    ) -> tuple[Keys, Tensor | None]:
        own, index = cache or (None, None)
        chosen = None if self.indexer is None else self.indexer(hidden, low_rank, context, index)
        return self.pool(hidden, context, own), chosen


@replay_safe
class CompressedAttention(nn.Module):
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

    def needs(self, dtype: torch.dtype | None) -> Needs:
        window = Storage(Kind(self.attention.window, 0), dtype, True, self.attention.backend)
        compressor = self.compressor
        if compressor is None:
            return window, ()
        index = () if compressor.indexer is None else compressor.indexer.pooling_needs(dtype)
        return window, (compressor.pooling_needs(dtype), index)

    def forward(self, hidden: Tensor, context: Context, cache: Any = None) -> Tensor:
        """`hidden` is `[B, S, hidden_size]`."""
        window, compressed = cache or (None, None)
        low_rank, key = project(hidden, self.q_a_proj, self.kv_proj)
        low_rank = self.q_a_norm(low_rank)
        query = self.q_b_proj(low_rank).unflatten(-1, (-1, self.head_size))
        query = unit_rms(query, self.eps, self.attention.backend)
        query, key, _ = context.angles.apply(query, self.kv_norm(key)[:, :, None])

        near = held(key, key, window)
        if self.compressor is None:
            keys, chosen = near, hidden.new_full((*hidden.shape[:2], 1), -1, dtype=torch.int32)
        else:
            keys, chosen = self.compressor(hidden, low_rank, context, compressed)
        output = self.attention.attend(query, keys, places_of(hidden, window), chosen, near, self.sinks)
        output = context.angles.turn(output, back=True).reshape(*hidden.shape[:2], self.groups, -1)
        return self.o_b_proj(self.o_a_proj(output).flatten(2))


def _weighted_sum(weights: Tensor, streams: Tensor) -> Tensor:
    return (weights[:, :, None] @ streams.to(weights.dtype))[:, :, 0].to(streams.dtype)


@replay_safe
class HyperConnection(nn.Module):
    """From the streams `[B, S, N, hidden_size]`: a block's input, each stream's share of its output, and
    the matrix `[B, S, N, N]` that mixes the streams meanwhile."""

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
        self.window = config.sliding_window

    def forward(self, streams: Tensor, context: Context, cache: Any, mask: None) -> Tensor:
        x, shares, mix = self.attn_hc(streams)
        x = self.self_attn(self.input_layernorm(x), context, cache)
        streams = torch.addcmul(mix @ streams, shares, x[:, :, None])
        x, shares, mix = self.ffn_hc(streams)
        x = self.mlp(self.post_attention_layernorm(x), context.token_ids)
        return torch.addcmul(mix @ streams, shares, x[:, :, None])


class V4Decoder(Decoder):
    """Layers that compress turn by `rotary_emb`, which has the long-context rule, and the others do not."""

    def __init__(self, config: Any, options: Options) -> None:
        layers = [V4Layer(config, options, index) for index in range(config.num_hidden_layers)]
        super().__init__(
            config, options, layers, options.norm(config), takes_masks=False, rotary_block="compress"
        )
        self.window_rotary_emb = options.rotary.from_config(
            config, layer_type="main", backend=options.backend
        )
        self.hc_head, self.streams = HyperHead(config, options), config.hc_mult
        self.kinds = [_rate(config, index) for index in range(len(layers))]
        self.check_steady()

    def context(self, kind: int | None, token_ids: Tensor, positions: Tensor, step: Step | None) -> Context:
        rotary = self.window_rotary_emb if kind is None else self.rotary_emb
        return Context.gather(rotary, token_ids, positions, kind, step)

    def finish(self, hidden: Tensor) -> Tensor:
        return super().finish(self.hc_head(hidden))


def build(config: Any, options: Options) -> CausalLM:
    options.refuse_window("DeepSeek-V4 has a window of its own, and sees what lies beyond it compressed")
    return CausalLM(config, options, V4Decoder(config, options))
