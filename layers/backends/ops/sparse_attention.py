"""The calls of sparse attention: choosing keys for each query, and attending to those and to a window."""

from typing import NamedTuple

from torch import Tensor

from layers.backends.ops.attention import Keys


class Distant(NamedTuple):
    """The keys to choose from. They have no mask, and a key need not stand for one token."""

    keys: Keys
    rows: Tensor  # int64 [B, S]: whose keys each query sees
    counts: Tensor  # int64 [B, S]: how many of them, from the first on

    def capacity(self) -> int:
        """A bound on `counts` that holds for every step over these pages."""
        return self.keys.key.shape[1] if self.keys.paging is None else self.keys.paging.slots

    def most(self) -> int:
        """The least bound on `counts` that is free to know."""
        paging = self.keys.paging
        return max(paging.read(0)[0]) if paging is not None and paging.is_on_host() else self.capacity()


class IndexerCall(NamedTuple):
    """Gives the numbers of each query's best `budget` keys, int32 `[B, S, budget]`, in any order.

    There is one key head, and its score is the sum over the query's heads of `weight * relu(query @ key)`.
    Where a query sees too few keys, the rest are -1. `budget` is at most the capacity.
    """

    query: Tensor  # [B, S, N, D]
    weights: Tensor | None  # [B, S, N]; None is all ones
    distant: Distant
    budget: int


class SparseAttentionCall(NamedTuple):
    """One softmax over a window, some distant keys and the sinks; gives `[B, S, N, Dv]`.

    The queries are the last tokens of `near`, as in an `AttentionCall`, and each sees `window` of those. Without
    a window, `near` is the distant keys. Number n of `chosen` stands for the `run` distant keys from
    `n * run` on, as far as the query sees them. None chooses all.
    """

    query: Tensor
    near: Keys
    window: int
    distant: Distant
    chosen: Tensor | None  # int32 [B, S, K]
    run: int
    scale: float
    dropout: float
    sinks: Tensor | None
