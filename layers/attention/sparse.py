"""Sparse attention: each query sees a window, and some distant keys that were chosen for it.

A distant key may be a token's own, or one entry that stands for a group of tokens. Everything here holds
a few values per query and chosen key, and never one for each pair of tokens.
"""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.attention.arguments import check_groups, of_one_dtype
from layers.backends import ops
from layers.backends.common.page_format import readable_by
from layers.backends.ops import Distant, History, Keys, Places
from layers.cache.protocol import OpenStep
from layers.operation import Operation
from layers.settings import Check, not_negative, probability


def stored_keys(key: Tensor, value: Tensor, step: OpenStep) -> Keys:
    """Check these keys and values, `[B, S, Nkv, D]`, and return them after any earlier ones."""
    key, value = of_one_dtype(key, value=value)
    if key.dim() != 4 or value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"keys and values must be [B, S, Nkv, D], got {list(key.shape)} and {list(value.shape)}"
        )
    return step.append(key, value)


class Groups(NamedTuple):
    """Lists the groups of `rate` tokens that a step touches, as `[B, G]` or packed.

    A row's last one may be unfinished. No query sees its entry, and the next step makes it again.
    """

    rate: int
    places: Places  # whose positions count groups

    def members(self, history: History, back: int = 0) -> Tensor:
        """Return the tokens of each group, or of the one so many groups `back`, as `[B, G, rate, C]`."""
        offsets = torch.arange(-back * self.rate, (1 - back) * self.rate, device=history.recent.device)
        rows, numbers = self.places
        return history.at(rows[..., None], numbers[..., None] * self.rate + offsets)


def distant(keys: Keys, queries: Places, rate: int = 1) -> Distant:
    """A query sees the keys whose `rate` tokens have all come, its own token included."""
    return Distant(keys, queries.rows, (queries.positions + 1) // rate, rate == 1 and keys.paging is not None)


def _check_queries(query: Tensor, keys: Keys, counts: Tensor) -> None:
    kv_heads, size = keys.key.shape[2], keys.key_size()
    if (
        query.dim() != 4
        or query.shape[:2] != counts.shape
        or query.shape[3] != size
        or query.shape[2] % kv_heads
    ):
        raise ValueError(
            f"queries must be [{', '.join(map(str, counts.shape))}, a multiple of {kv_heads} heads, {size}], "
            f"got {list(query.shape)}"
        )


def _check_reach(keys: Keys, rows: int, count: int) -> None:
    """Check that keys without pages are enough for queries that count from a row's start."""
    if keys.paging is None and (keys.key.shape[0] != rows or keys.key.shape[1] < count):
        raise ValueError(f"the queries need {rows} rows of {count} keys, got {list(keys.key.shape)}")


@replay_safe
class Selector(Operation):
    """Chooses each query's best `budget` keys; see `IndexerCall`. The choice has no gradient."""

    _fixed = ("title", "budget")

    def __init__(self, budget: int, backend: str | None) -> None:
        super().__init__(f"selection (budget={budget})", backend)
        self.budget = checks.integer("the indexer's budget", budget)

    def call(
        self, query: Tensor, weights: Tensor | None, keys: Keys, places: Places, rate: int = 1
    ) -> ops.IndexerCall:
        seen = distant(keys, places, rate)
        _check_queries(query, keys, seen.counts)
        _check_reach(keys, query.shape[0], query.shape[1] // rate)
        if weights is not None and weights.shape != query.shape[:3]:
            raise ValueError(f"the heads' weights must be {list(query.shape[:3])}, got {list(weights.shape)}")
        return ops.IndexerCall(query, weights, seen, min(self.budget, seen.capacity()))

    def choose(self, call: ops.IndexerCall) -> Tensor:
        query, weights, seen, budget = call
        keys = seen.keys._replace(key=seen.keys.key.detach(), value=seen.keys.value.detach())
        weights = None if weights is None else weights.detach()
        return self(ops.IndexerCall(query.detach(), weights, seen._replace(keys=keys), budget))


@replay_safe
class SparseAttention(Operation):
    """Takes one softmax over the last `window` tokens, chosen distant keys, and sinks.

    Args:
        rate: The tokens that a distant key stands for.
        block: The distant keys that one choice stands for.
    """

    _fixed = ("title", "window", "rate", "block")
    _checks: ClassVar[Mapping[str, Check]] = {"scale": not_negative, "dropout": probability}

    def __init__(
        self, num_heads: int, num_kv_heads: int, scale: float, *, window: int = 0, rate: int = 1,
        block: int = 1, dropout: float = 0.0, backend: str | None = None,
    ) -> None:  # fmt: skip
        super().__init__(f"selected attention (window={window}, rate={rate}, block={block})", backend)
        check_groups(num_heads, num_kv_heads)
        self.num_heads, self.num_kv_heads, self.scale = num_heads, num_kv_heads, scale
        self.window, self.rate, self.block, self.dropout = window, rate, block, dropout

    def call(
        self, query: Tensor, keys: Keys, places: Places, chosen: Tensor | None, near: Keys | None = None,
        sinks: Tensor | None = None,
    ) -> ops.SparseAttentionCall:  # fmt: skip
        """Check a call of `query`, `[B, S, N, D]`. A `chosen` of None takes all; `near` holds the window."""
        keys = readable_by(self.backend, keys)
        seen, near = distant(keys, places, self.rate), near or keys
        batch, tokens, heads, _ = query.shape
        _check_queries(query, keys, seen.counts)
        # Latent attention may expand its keys to one for each head.
        if heads != self.num_heads or keys.key.shape[2] not in (self.num_kv_heads, heads):
            raise ValueError(
                f"expected {self.num_heads} heads and {self.num_kv_heads} KV heads, "
                f"got {heads} and {keys.key.shape[2]}"
            )
        _check_reach(keys, batch, tokens // self.rate)
        _check_reach(near, batch, tokens)
        if (near.key.shape[2:], near.value.shape[3]) != (keys.key.shape[2:], keys.value.shape[3]):
            raise ValueError(
                f"near and distant keys must be alike, got {list(near.key.shape)} and {list(keys.key.shape)}"
            )
        if chosen is not None and (chosen.shape[:-1] != (batch, tokens) or not chosen.numel()):
            raise ValueError(f"the choice must be [{batch}, {tokens}, K], got {list(chosen.shape)}")
        if sinks is not None and sinks.shape != (heads,):
            raise ValueError(f"sinks must be [{heads}], got {list(sinks.shape)}")
        dropout = self.dropout if self.training else 0.0
        return ops.SparseAttentionCall(
            query, near, self.window, seen, chosen, self.block, self.scale, dropout, sinks
        )
