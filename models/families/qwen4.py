"""Qwen4, dense and with experts.

It has Qwen3.5's delta-rule and gated attention layers, with two changes. Attention is sparse: an indexer
averages small keys over blocks of tokens, and a query attends to the tokens of its best blocks and to those
of its own unfinished one. And the residual is several streams: each block reads a gated mean of them, and
adds its output to each with a weight of its own. In the expert models, some layers also look up the last few
tokens in large hashed tables, and let each stream take as much of the result as suits it.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.attention.sparse import Groups, Selector, SparseAttention, held, places_of
from layers.cache.manager import Step
from layers.cache.step_metadata import history_of
from layers.cache.storage import Grouped, Kind, Needs, Storage, ring_of
from layers.causal_conv import CausalConvolution
from layers.linear import GatedMLP, Linear, project
from layers.ngram_embedding import NGramEmbedding
from layers.norm import plus_one, unit_rms
from models.context import Context
from models.decoder import CausalLM, Decoder, Options, needs_of
from models.families import qwen
from models.families.qwen3_next import GatedAttention, centered_norm, delta_rule

MODEL_TYPES = ("qwen4_text", "qwen4_moe_text")


@replay_safe
class BlockIndexer(nn.Module):
    def __init__(self, config: Any, options: Options) -> None:
        super().__init__()
        self.rate, self.head_size = config.indexer_compress_ratio, config.indexer_head_dim
        self.backend = options.backend
        channels = (config.indexer_n_heads + 1) * self.head_size  # the queries, then one key
        self.index_qk_proj = Linear(config.hidden_size, channels, False, options.backend)
        self.q_layernorm = centered_norm(self.head_size, config, options)
        self.k_layernorm = centered_norm(self.head_size, config, options)
        self.selector = Selector(config.indexer_budget // self.rate, options.backend)

    def needs(self, dtype: torch.dtype | None) -> Needs:
        return ring_of(self.rate, self.backend), Storage(Grouped(self.rate), dtype, True, self.backend)

    def forward(self, hidden: Tensor, context: Context, cache: Any) -> Tensor:
        """The numbers of the blocks that each token attends to, `[B, S, K]`."""
        ring, entries = cache or (None, None)
        heads = self.index_qk_proj(hidden).unflatten(-1, (-1, self.head_size))
        query = context.angles.turn(self.q_layernorm(heads[:, :, :-1]))
        members = Groups.of(hidden, self.rate, entries).members(history_of(heads[:, :, -1], ring))
        key = context.turn_groups(self.k_layernorm(members.mean(dim=2, keepdim=True)))
        places = places_of(hidden, ring)
        best = self.selector.choose(query, None, held(key, key, entries), places, self.rate)
        unfinished = (places.positions[..., None] + 1) // self.rate
        return torch.cat((best, unfinished.int()), dim=-1)


@replay_safe
class IndexedAttention(GatedAttention):
    def __init__(self, config: Any, options: Options) -> None:
        attention = SparseAttention(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim**-0.5,
            run=config.indexer_compress_ratio,
            dropout=config.attention_dropout or 0.0,
            backend=options.backend,
        )
        super().__init__(config, options, attention)
        self.indexer = BlockIndexer(config, options)

    def needs(self, dtype: torch.dtype | None) -> Needs:
        return Storage(Kind(None, 0), dtype, False, self.attention.backend), needs_of(self.indexer, dtype)

    def attend(
        self, hidden: Tensor, query: Tensor, key: Tensor, value: Tensor, context: Any, cache: Any
    ) -> Tensor:
        pages, index = cache or (None, None)
        query, key, _ = context.angles.apply(query, key)
        chosen = self.indexer(hidden, context, index)
        return self.attention.attend(query, held(key, value, pages), places_of(hidden, pages), chosen)


@replay_safe
class StreamNorm(nn.Module):
    """A centered RMS norm of each stream of `[B, S, streams, hidden_size]`, with weights of its own."""

    def __init__(self, config: Any, options: Options) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.hc_count * config.hidden_size))
        self.eps, self.backend = config.rms_norm_eps, options.backend

    def forward(self, streams: Tensor) -> Tensor:
        weight = plus_one(self.weight).view(streams.shape[2:])
        return (unit_rms(streams.to(weight.dtype), self.eps, self.backend) * weight).to(streams.dtype)


@replay_safe
class GatedResidual(nn.Module):
    """Reads one input from the streams. If it `writes`, it also says how much of an output each will take."""

    def __init__(self, config: Any, options: Options, writes: bool = True) -> None:
        super().__init__()
        width, backend = config.hc_count * config.hidden_size, options.backend
        self.hc_norm = StreamNorm(config, options)
        self.input_mix_weight_down = Linear(width, config.hc_lowrank, False, backend)
        self.input_mix_weight_up = Linear(config.hc_lowrank, width, False, backend)
        self.block_inject_weight = Linear(width, config.hc_count, False, backend) if writes else None

    def forward(self, streams: Tensor) -> Any:
        normed, count = self.hc_norm(streams), streams.shape[2]
        gate = self.input_mix_weight_up(F.silu(self.input_mix_weight_down(normed.flatten(2)) / count))
        mixed = (gate.sigmoid().view_as(normed) * normed).mean(dim=2)
        if self.block_inject_weight is None:
            return mixed
        return mixed, 2 * (self.block_inject_weight(normed.flatten(2)) / count).sigmoid()[..., None]


@replay_safe
class PerLayerEmbedding(nn.Module):
    """The n-grams that end at a token give one value, and a key for each stream to weigh it by."""

    def __init__(self, config: Any, options: Options, number: int) -> None:
        super().__init__()
        size, width, backend = config.ple_embed_dim, config.hc_count * config.hidden_size, options.backend
        end = config.eos_token_id
        self.ple_embedding = NGramEmbedding(
            size,
            longest=config.ngram_size,
            heads=config.heads_per_ngram,
            least_rows=config.ngram_vocab_size_base,
            number=number,
            multiple=config.make_ngram_vocab_size_divisible_by,
            shards=config.split_ngram_parts,
            end_token=end[0] if isinstance(end, list) else end,
        )
        self.key_proj = Linear(size, width, False, backend)
        self.value_proj = Linear(size, config.hidden_size, False, backend)
        self.norm_key, self.norm_query, self.norm_conv = (StreamNorm(config, options) for _ in range(3))
        # A cache holds `taps * ngram_size` inputs for each row.
        taps = checks.integer("ple_conv_kernel_size", config.ple_conv_kernel_size, most=256)
        self.conv1d = CausalConvolution(width, taps, config.ngram_size, backend)
        self._rings = ring_of(config.ngram_size, backend), self.conv1d.ring()

    def needs(self, dtype: torch.dtype | None) -> Needs:
        return self._rings

    def forward(self, streams: Tensor, token_ids: Tensor, cache: Any) -> Tensor:
        tokens, inputs = cache or (None, None)
        key, value = project(
            self.ple_embedding(token_ids, streams.dtype, tokens), self.key_proj, self.value_proj
        )
        match = self.norm_key(key.view_as(streams)) * self.norm_query(streams)
        match = match.sum(dim=-1, keepdim=True) / math.sqrt(streams.shape[-1])
        value = (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid() * value[:, :, None]
        return value + self.conv1d(self.norm_conv(value).flatten(2), inputs).view_as(value)


@replay_safe
class Qwen4Layer(nn.Module):
    window = None

    def __init__(self, config: Any, options: Options, index: int) -> None:
        super().__init__()
        embedded = getattr(config, "ple_layer_ids", [])  # counted from 1
        self.ple = (
            PerLayerEmbedding(config, options, embedded.index(index + 1)) if index + 1 in embedded else None
        )
        self.attn_hyper_connection = GatedResidual(config, options)
        self.attends = config.layer_types[index] != "linear_attention"
        if self.attends:
            self.self_attn = IndexedAttention(config, options)
        else:
            self.linear_attn = delta_rule(config, options, config.output_gate_type or config.hidden_act)
        self.mlp_hyper_connection = GatedResidual(config, options)
        self.mlp = (
            qwen.experts(config, options, normalize=config.norm_topk_prob, shared=True)
            if config.model_type == "qwen4_moe_text"
            else GatedMLP(config.hidden_size, config.intermediate_size, False, options.backend)
        )

    def needs(self, dtype: torch.dtype | None) -> Needs:
        own = needs_of(self.self_attn if self.attends else self.linear_attn, dtype)
        return own, () if self.ple is None else needs_of(self.ple, dtype)

    def forward(self, streams: Tensor, context: Context, cache: Any, mask: None) -> Tensor:
        own, ngrams = cache or (None, None)
        if self.ple is not None:
            streams = streams + self.ple(streams, context.token_ids, ngrams)
        x, shares = self.attn_hyper_connection(streams)
        x = self.self_attn(x, context, own) if self.attends else self.linear_attn(x, own)
        streams = streams + shares * x[:, :, None]
        x, shares = self.mlp_hyper_connection(streams)
        return streams + shares * self.mlp(x)[:, :, None]


class Qwen4Decoder(Decoder):
    def __init__(self, config: Any, options: Options) -> None:
        layers = [Qwen4Layer(config, options, index) for index in range(config.num_hidden_layers)]
        super().__init__(config, options, layers, None, takes_masks=False)
        self.hyper_connection_mixer = GatedResidual(config, options, writes=False)
        self.streams = config.hc_count
        self.kinds = [config.indexer_compress_ratio if layer.attends else None for layer in layers]
        self.check_steady()

    def context(self, kind: int | None, token_ids: Tensor, positions: Tensor, step: Step | None) -> Context:
        return Context.gather(self.rotary_emb, token_ids, positions, kind, step)

    def finish(self, hidden: Tensor) -> Tensor:
        return self.hyper_connection_mixer(hidden)


def build(config: Any, options: Options) -> CausalLM:
    options.refuse_window("Qwen4's indexer chooses the keys of each query")
    checks.integer("indexer_compress_ratio", config.indexer_compress_ratio, most=2**16)
    return CausalLM(config, options, Qwen4Decoder(config, options))
