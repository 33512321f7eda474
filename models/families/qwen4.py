"""Qwen4, dense and with experts. `qwen4_exp` is the network with experts under another name.

It has Qwen3.5's delta-rule and gated attention layers, with two changes. Attention is sparse: an indexer
averages small keys over blocks of tokens, and a query attends to the tokens of its best blocks and to those
of its own unfinished one. And the residual is several streams: each block reads a gated mean of them, and
adds its output to each with a weight of its own. In the expert models, some layers also look up the last few
tokens in large hashed tables, and let each stream take as much of the result as suits it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from layers import GatedDeltaNet, GroupedQueryAttention, RMSNorm
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.activation import sigmoid, silu
from layers.attention.sparse import Groups, Selector, SparseAttention, stored_keys
from layers.blocks.configs import QWEN4, LayerConfig
from layers.blocks.grouped_query import grouped_query_arguments
from layers.blocks.indexed import tied_to
from layers.blocks.norm import plus_one, unit_rms
from layers.cache.planned_step import PlannedStep
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec, KVSpec, Retention, RingSpec
from layers.cached_layer import CachedLayer, cache_spec_of
from layers.causal_conv import CausalConvolution
from layers.linear import Linear, project
from layers.ngram_embedding import NGramEmbedding
from layers.rotary.angles import Angles, AngleSpec, check_steady
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families import qwen3_next
from models.families.family import Family
from models.parallel import split_attention


@replay_safe
class BlockIndexer(CachedLayer):
    def __init__(self, config: Any, options: Options) -> None:
        super().__init__()
        self.rate, self.head_size = config.indexer_compress_ratio, config.indexer_head_dim
        self.backend = options.backend
        channels = (config.indexer_n_heads + 1) * self.head_size  # the queries, then one key
        self.index_qk_proj = Linear(config.hidden_size, channels, False, options.backend)
        self.q_layernorm = RMSNorm(self.head_size, config.rms_norm_eps, centered=True, backend=self.backend)
        self.k_layernorm = RMSNorm(self.head_size, config.rms_norm_eps, centered=True, backend=self.backend)
        self.selector = Selector(config.indexer_budget // self.rate, options.backend)

    def cache_spec(self) -> CacheSpec:
        keys = KVSpec(self.backend, Retention(rate=self.rate), values_in_keys=True)
        return {"inputs": RingSpec(self.backend, self.rate), "keys": keys}

    def forward(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        """Return the numbers of the blocks that each token attends to, `[B, S, K]`."""
        heads = self.index_qk_proj(hidden).unflatten(-1, (-1, self.head_size))
        query = angles.rotate(self.q_layernorm(heads[:, :, :-1]))
        groups = Groups(self.rate, step.places(hidden, self.rate))
        members = groups.members(step["inputs"].remember(heads[:, :, -1]))
        key = angles.rotate(self.k_layernorm(members.mean(dim=2, keepdim=True)), groups=True)
        keys, places = stored_keys(key, key, step["keys"]), step.places(hidden)
        best = self.selector.choose(self.selector.call(query, None, keys, places, self.rate))
        unfinished = (places.positions[..., None] + 1) // self.rate
        return torch.cat((best, unfinished.int()), dim=-1)


@replay_safe
class IndexedAttention(GroupedQueryAttention):
    _takes_masks = False
    attention: SparseAttention  # type: ignore[assignment]

    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        arguments = grouped_query_arguments(LayerConfig(type(self), config, index))
        super().__init__(**arguments, rotary=rotary, backend=options.backend)
        self.attention = SparseAttention(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim**-0.5,
            block=config.indexer_compress_ratio,
            dropout=config.attention_dropout or 0.0,
            backend=options.backend,
        )
        self.indexer = BlockIndexer(config, options)

    def cache_spec(self) -> CacheSpec:
        return {"kv": KVSpec(self.attention.backend), "indexer": cache_spec_of(self.indexer)}

    def angle_spec(self) -> AngleSpec:
        return AngleSpec(rate=self.attention.block)

    def attend(
        self, hidden: Tensor, query: Tensor, key: Tensor, value: Tensor, angles: Angles, step: OpenStep
    ) -> Tensor:
        query, key, _ = angles.apply(query, key)
        chosen, keys = self.indexer(hidden, angles, step["indexer"]), stored_keys(key, value, step["kv"])
        output = self.attention(self.attention.call(query, keys, step.places(hidden), chosen))
        return tied_to(self.indexer, output)


@replay_safe
class StreamNorm(nn.Module):
    """Applies a centered RMS norm to each stream of `[B, S, streams, hidden_size]`, with its own weights."""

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
        self.hc_norm, self.backend = StreamNorm(config, options), backend
        self.input_mix_weight_down = Linear(width, config.hc_lowrank, False, backend)
        self.input_mix_weight_up = Linear(config.hc_lowrank, width, False, backend)
        self.block_inject_weight = Linear(width, config.hc_count, False, backend) if writes else None

    def forward(self, streams: Tensor) -> Any:
        normed, count, backend = self.hc_norm(streams), streams.shape[2], self.backend
        gate = self.input_mix_weight_up(silu(self.input_mix_weight_down(normed.flatten(2)) / count, backend))
        mixed = (sigmoid(gate, backend).view_as(normed) * normed).mean(dim=2)
        if self.block_inject_weight is None:
            return mixed
        return mixed, 2 * sigmoid(self.block_inject_weight(normed.flatten(2)) / count, backend)[..., None]


@replay_safe
class PerLayerEmbedding(CachedLayer):
    """The n-grams that end at a token give one value, and a key for each stream to weigh it by."""

    def __init__(self, config: Any, options: Options, number: int) -> None:
        super().__init__()
        size, width, backend = config.ple_embed_dim, config.hc_count * config.hidden_size, options.backend
        end, self.backend = config.eos_token_id, backend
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
        self._spec = {"tokens": RingSpec(backend, config.ngram_size), "conv1d": self.conv1d.ring_spec()}

    def cache_spec(self) -> CacheSpec:
        return self._spec

    def forward(self, streams: Tensor, token_ids: Tensor, step: OpenStep) -> Tensor:
        if (embeddings := step["tokens"].prepared()) is None:
            embeddings = self.ple_embedding(token_ids, streams.dtype, step["tokens"])
        key, value = project(embeddings.to(streams.dtype), self.key_proj, self.value_proj)
        match = self.norm_key(key.view_as(streams)) * self.norm_query(streams)
        match = match.sum(dim=-1, keepdim=True) / math.sqrt(streams.shape[-1])
        value = sigmoid(match.sign() * match.abs().clamp(min=1e-6).sqrt(), self.backend) * value[:, :, None]
        return value + self.conv1d(self.norm_conv(value).flatten(2), step["conv1d"]).view_as(value)


@replay_safe
class Qwen4Layer(CachedLayer):
    _takes_masks = False

    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        super().__init__()
        embedded = getattr(config, "ple_layer_ids", [])  # counted from 1
        self.ple = (
            PerLayerEmbedding(config, options, embedded.index(index + 1)) if index + 1 in embedded else None
        )
        self.attn_hyper_connection = GatedResidual(config, options)
        self.attends = config.layer_types[index] != "linear_attention"
        if self.attends:
            self.self_attn = IndexedAttention(config, options, index, rotary)
        else:
            self.linear_attn = GatedDeltaNet.from_config(config, index, backend=options.backend)
        self.mlp_hyper_connection = GatedResidual(config, options)
        self.mlp = options.mlp(config, index)

    def cache_spec(self) -> CacheSpec:
        spec = {"mixer": cache_spec_of(self.self_attn if self.attends else self.linear_attn)}
        return spec if self.ple is None else {**spec, "ple": cache_spec_of(self.ple)}

    def forward(self, streams: Tensor, angles: Angles, step: OpenStep, token_ids: Tensor) -> Tensor:
        if self.ple is not None:
            streams = streams + self.ple(streams, token_ids, step["ple"])
        x, shares = self.attn_hyper_connection(streams)
        x = (self.self_attn if self.attends else self.linear_attn)(x, positions=angles, cache=step["mixer"])
        streams = streams + shares * x[:, :, None]
        x, shares = self.mlp_hyper_connection(streams)
        return streams + shares * self.mlp(x)[:, :, None]


class Qwen4Decoder(Decoder):
    def __init__(self, config: Any, options: Options) -> None:
        rotary = options.rotary_emb(config)
        check_steady(rotary)
        layers = [Qwen4Layer(config, options, index, rotary) for index in range(config.num_hidden_layers)]
        super().__init__(config, layers, None, rotary_emb=rotary)
        self.hyper_connection_mixer = GatedResidual(config, options, writes=False)
        self.streams = config.hc_count

    def prepare_decode(self, input_ids: Tensor, step: PlannedStep) -> None:
        """Look the n-grams up, since their tables may lie on the host."""
        for index, layer in enumerate(self.layers):
            if isinstance(ple := getattr(layer, "ple", None), PerLayerEmbedding):
                ring = step[str(index)]["ple"]["tokens"]
                dtype = torch.promote_types(ple.conv1d.weight.dtype, torch.float32)
                ring.prepare(ple.ple_embedding(input_ids, dtype, ring))

    def finish(self, hidden: Tensor) -> Tensor:
        return self.hyper_connection_mixer(hidden)


def build(config: Any, options: Options) -> CausalLM:
    options.refuse_window("Qwen4's indexer chooses the keys of each query")
    checks.integer("indexer_compress_ratio", config.indexer_compress_ratio, most=2**16)
    return CausalLM(config, options, Qwen4Decoder(config, options))


FAMILY = Family(
    tuple(QWEN4),
    build,
    min_transformers="5.27",
    sizes=(
        *qwen3_next.FAMILY.sizes, "indexer_n_heads", "indexer_head_dim", "indexer_budget", "hc_count",
        "hc_lowrank", "ple_embed_dim",
    ),
    partial_rotary=True,
    keep_dtype=qwen3_next.FAMILY.keep_dtype,
    never_quantize=(*qwen3_next.FAMILY.never_quantize, ".block_inject_weight"),
    splitters={IndexedAttention: split_attention},
)  # fmt: skip
