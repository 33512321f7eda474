"""DeepSeek-V4's attention: a short window, and all that lies beyond it compressed."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.attention.sparse import SparseAttention, stored_keys
from layers.backends.ops import IndexerCall, Keys, SparseAttentionCall
from layers.blocks.base import Device, building, size_or
from layers.blocks.compressor import Compressor, GroupIndexer
from layers.blocks.configs import LayerConfig
from layers.blocks.indexed import IndexedMixer, tied_to
from layers.blocks.mixer import Mixer, head_size_for, rotary_or_default
from layers.blocks.norm import RMSNorm, unit_rms
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec, KVSpec, Retention
from layers.cached_layer import cache_spec_of
from layers.linear import GroupedLinear, Linear, project
from layers.rotary.angles import Angles, AngleSpec, check_steady
from layers.rotary.base import RotaryBase
from layers.rotary.deepseek import AscendDeepseekScalingRotaryEmbedding
from layers.settings import Check, not_negative

_WINDOW_ONLY, _SPARSE, _HEAVY = (
    "sliding_attention",
    "compressed_sparse_attention",
    "heavily_compressed_attention",
)


def _reversible_rotary(name: str, value: Any) -> RotaryBase:
    if isinstance(value, AscendDeepseekScalingRotaryEmbedding) and not value.is_neox_style:
        raise ValueError(
            f"{name} must keep the channels in order, got an {type(value).__name__} that does not"
        )
    return Mixer._checks["rotary"](name, value)


@replay_safe
class CompressedAttention(IndexedMixer):
    """Takes one softmax over a window, one pooled key for each earlier group of tokens, and a sink.

    All heads share one key, which is also the value, so the rotation that it got is undone on the output.

    Args:
        window: How many tokens a query sees as they are, its own included.
        compress_rate: The tokens in a group, which a learned softmax pools. None leaves only the window.
        top_k: How many groups an indexer chooses for each query. Groups then overlap by half. With None, a
            query sees every finished group.
        head_size: Defaults to that of `rotary`, or else to `hidden_size // num_heads`.
        rotary: Defaults to an `AscendRotaryEmbedding` over half of each head.
        q_lora_rank: The size from which the queries are expanded. It defaults to half of `hidden_size`.
        o_groups: The heads' outputs are projected in this many groups, each to `o_lora_rank` channels, and
            only then together. The rank defaults to `hidden_size // o_groups`.
        index_heads: The indexer's query heads, each of `index_head_size`, which defaults to `head_size`.
    """

    _fixed = (*Mixer._fixed, "head_size", "window", "top_k")
    _checks: ClassVar[Mapping[str, Check]] = {
        "rotary": _reversible_rotary,
        "groups": checks.integer,
        "eps": not_negative,
    }

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        window: int,
        compress_rate: int | None,
        top_k: int | None = None,
        head_size: int | None = None,
        rotary: RotaryBase | None = None,
        q_lora_rank: int | None = None,
        o_groups: int = 1,
        o_lora_rank: int | None = None,
        index_heads: int = 8,
        index_head_size: int | None = None,
        eps: float = 1e-6,
        dropout: float = 0.0,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size)
        if checks.integer("num_heads", num_heads) % checks.integer("o_groups", o_groups):
            raise ValueError(f"o_groups must divide the {num_heads} attention heads, got {o_groups}")
        if top_k is not None and compress_rate is None:
            raise ValueError(f"top_k={top_k} needs groups to choose from, got compress_rate=None")
        rate = 1 if compress_rate is None else checks.integer("compress_rate", compress_rate, most=2**16)
        size = head_size_for(rotary, hidden_size // num_heads, "head_size", head_size)
        q_rank = size_or(hidden_size // 2, "q_lora_rank", q_lora_rank)
        o_rank = size_or(hidden_size // o_groups, "o_lora_rank", o_lora_rank)
        self.head_size, self.groups, self.eps = size, o_groups, eps
        with building(self, device, dtype):
            self.rotary = rotary_or_default(rotary, size, "head_size", backend, size // 2)
            self.q_a_proj = Linear(hidden_size, q_rank, False, backend)
            self.q_a_norm = RMSNorm(q_rank, eps, backend=backend)
            self.q_b_proj = Linear(q_rank, num_heads * size, False, backend)
            self.kv_proj = Linear(hidden_size, size, False, backend)
            self.kv_norm = RMSNorm(size, eps, backend=backend)
            self.sinks = nn.Parameter(torch.zeros(num_heads))
            self.o_a_proj = GroupedLinear(o_groups, num_heads // o_groups * size, o_rank, backend)
            self.o_b_proj = Linear(o_groups * o_rank, hidden_size, False, backend)
            index_size = size_or(size, "index_head_size", index_head_size)
            indexer, index_heads = None, checks.integer("index_heads", index_heads)
            if top_k is not None:
                checks.integer("index_head_size", index_size, self.rotary.rotary_dim)
                sizes = q_rank, index_heads, index_size, checks.integer("top_k", top_k)
                indexer = GroupIndexer(hidden_size, *sizes, rate, eps, backend)
            self.compressor = (
                None if compress_rate is None else Compressor(hidden_size, size, rate, indexer, eps, backend)
            )
        check_steady(self.rotary)
        self.attention = SparseAttention(
            num_heads, 1, size**-0.5, window=checks.integer("window", window), rate=rate, dropout=dropout,
            backend=backend,
        )  # fmt: skip

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build a layer's attention. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx, ("deepseek_v4",))
        config, layer_type, rate = layer.config, layer.layer_type(_WINDOW_ONLY, _SPARSE, _HEAVY), None
        if layer_type != _WINDOW_ONLY:
            given = config.compress_rates.get(layer_type)
            rate = checks.integer(f"the compress rate of {layer_type}", given, most=2**16)
        arguments = {
            **{
                name: getattr(config, name)
                for name in ("hidden_size", "q_lora_rank", "o_groups", "o_lora_rank")
            },
            "num_heads": config.num_attention_heads,
            "head_size": config.head_dim,
            "window": checks.integer("sliding_window", config.sliding_window),
            "compress_rate": rate,
            "top_k": checks.integer("index_topk", config.index_topk) if layer_type == _SPARSE else None,
            "index_heads": config.index_n_heads,
            "index_head_size": config.index_head_dim,
            "eps": config.rms_norm_eps,
        }
        return cls(**arguments | layer.attention_options(options, "main" if rate is None else "compress"))

    @property
    def window(self) -> int:
        return self.attention.window

    @property
    def top_k(self) -> int | None:
        indexer = None if self.compressor is None else self.compressor.indexer
        return None if indexer is None else indexer.selector.budget

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.sinks)

    def cache_spec(self) -> CacheSpec:
        spec = {"kv": KVSpec(self.attention.backend, Retention(self.window), values_in_keys=True)}
        return spec if self.compressor is None else {**spec, "compressor": cache_spec_of(self.compressor)}

    def angle_spec(self) -> AngleSpec:
        return AngleSpec(rate=None if self.compressor is None else self.attention.rate)

    def mix(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        low_rank, query, near = self._project(hidden, angles, step)
        if self.compressor is None:
            keys, chosen = near, hidden.new_full((*hidden.shape[:2], 1), -1, dtype=torch.int32)
        else:
            keys, chosen = self.compressor(hidden, low_rank, angles, step["compressor"])
        output = self.attention(
            self.attention.call(query, keys, step.places(hidden), chosen, near, self.sinks)
        )
        output = angles.rotate(output, back=True).reshape(*hidden.shape[:2], self.groups, -1)
        output = self.o_b_proj(self.o_a_proj(output).flatten(2))
        indexer = getattr(self.compressor, "indexer", None)
        return output if indexer is None else tied_to(indexer, output)

    def indexer_calls(
        self, hidden: Tensor, angles: Angles, step: OpenStep
    ) -> tuple[IndexerCall, SparseAttentionCall]:
        if self.compressor is None or (indexer := self.compressor.indexer) is None:
            raise ValueError("indexer_loss needs a block with an indexer, but this one has top_k=None")
        with torch.no_grad():
            low_rank, query, near = self._project(hidden, angles, step)
            keys = self.compressor.pool(hidden, angles, step)
        indexing = indexer.call(hidden, low_rank, angles, step)
        chosen = indexer.selector.choose(indexing)
        return indexing, self.attention.call(query, keys, step.places(hidden), chosen, near, self.sinks)

    def _project(self, hidden: Tensor, angles: Angles, step: OpenStep) -> tuple[Tensor, Tensor, Keys]:
        """Return what the queries were expanded from, the queries, and the keys of the window."""
        low_rank, key = project(hidden, self.q_a_proj, self.kv_proj)
        low_rank = self.q_a_norm(low_rank)
        query = self.q_b_proj(low_rank).unflatten(-1, (-1, self.head_size))
        query = unit_rms(query, self.eps, self.attention.backend)
        query, key, _ = angles.apply(query, self.kv_norm(key)[:, :, None])
        return low_rank, query, stored_keys(key, key, step["kv"])
