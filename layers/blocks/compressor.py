"""Pools each group of tokens into one key, and chooses among those keys, for `CompressedAttention`."""

import torch
from torch import Tensor, nn

from layers._support.fast_path import replay_safe
from layers.attention.sparse import Groups, Selector, stored_keys
from layers.backends.ops import IndexerCall, Keys
from layers.blocks.base import reset_children
from layers.blocks.norm import RMSNorm
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec, KVSpec, Retention, RingSpec
from layers.cached_layer import CachedLayer, cache_spec_of
from layers.linear import Linear, project
from layers.rotary.angles import Angles


class Pooling(CachedLayer):
    """Makes one key of each group. With `overlap`, a token gives one half to the next group, too."""

    _fixed = ("rate", "overlap", "backend")

    def __init__(
        self, hidden_size: int, size: int, rate: int, overlap: bool, eps: float, backend: str | None
    ) -> None:
        super().__init__()
        self.rate, self.overlap, self.backend = rate, overlap, backend
        width = 2 * size if overlap else size
        self.kv_proj = Linear(hidden_size, width, False, backend)
        self.gate_proj = Linear(hidden_size, width, False, backend)
        self.position_bias = nn.Parameter(torch.zeros(rate, width))
        self.kv_norm = RMSNorm(size, eps, backend=backend)

    def reset_parameters(self) -> None:
        reset_children(self)
        nn.init.zeros_(self.position_bias)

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
        # On a CPU, the bits of `softmax` over an inner axis would depend on the number of groups in the step.
        weights = (logits - logits.detach().amax(dim=2, keepdim=True)).exp()
        pooled = (values * weights).sum(dim=2, keepdim=True) / weights.sum(dim=2, keepdim=True)
        key = angles.rotate(self.kv_norm(pooled.to(values.dtype)), groups=True)
        return stored_keys(key, key, step["keys"])


@replay_safe
class GroupIndexer(Pooling):
    """Pools small keys of its own, and gives the numbers of each query's best groups, `[B, S, K]`."""

    def __init__(
        self, hidden_size: int, query_size: int, heads: int, size: int, top_k: int, rate: int, eps: float,
        backend: str | None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, size, rate, True, eps, backend)
        self.q_b_proj = Linear(query_size, heads * size, False, backend)
        self.scorer = nn.ModuleDict({"weights_proj": Linear(hidden_size, heads, False, backend)})
        self.selector = Selector(top_k, backend)

    def forward(self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        return self.selector.choose(self.call(hidden, low_rank, angles, step))

    def call(self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep) -> IndexerCall:
        keys, weights = self.pool(hidden, angles, step), self.scorer["weights_proj"](hidden)
        query = angles.rotate(self.q_b_proj(low_rank).unflatten(-1, (-1, keys.key.shape[3])))
        return self.selector.call(query, weights, keys, step.places(hidden), self.rate)


@replay_safe
class Compressor(Pooling):
    """Gives the distant keys, and each query's choice among them, which is None for all."""

    def __init__(
        self, hidden_size: int, size: int, rate: int, indexer: GroupIndexer | None, eps: float,
        backend: str | None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, size, rate, indexer is not None, eps, backend)
        self.indexer = indexer

    def cache_spec(self) -> CacheSpec:
        own = super().cache_spec()
        return own if self.indexer is None else {**own, "indexer": cache_spec_of(self.indexer)}

    def forward(
        self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep
    ) -> tuple[Keys, Tensor | None]:
        chosen = None if self.indexer is None else self.indexer(hidden, low_rank, angles, step["indexer"])
        return self.pool(hidden, angles, step), chosen
