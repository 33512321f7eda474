"""Sparse attention makes two calls: one chooses keys for each query, and one attends to them."""

from typing import NamedTuple

from torch import Tensor

from layers.backends.ops.attention import Keys


class Distant(NamedTuple):
    """These are the keys to choose from. They have no mask, and a key need not stand for one token."""

    keys: Keys
    rows: Tensor  # int64 [B, S]: whose keys each query sees
    counts: Tensor  # int64 [B, S]: how many of them, from the first on
    causal: bool = False  # the keys are paged tokens, the last of which are the queries' own

    def capacity(self) -> int:
        """Return a bound on `counts` that holds for every step over these pages."""
        return self.keys.key.shape[1] if self.keys.paging is None else self.keys.paging.slots

    def most(self) -> int:
        """Return the tightest bound on `counts` that needs no device sync."""
        paging = self.keys.paging
        return max(paging.read(0)[0]) if paging is not None and paging.is_on_host() else self.capacity()


class IndexerCall(NamedTuple):
    """Return the indices of each query's best `budget` keys, int32 `[B, S, budget]`, in any order.

    There is one key head, and its score is the sum over the query's heads of `weight * relu(query @ key)`.
    Where a query sees too few keys, the rest are -1. `budget` is at most the capacity.
    """

    query: Tensor  # [B, S, N, D]
    weights: Tensor | None  # [B, S, N]; None is all ones
    distant: Distant
    budget: int


class SparseAttentionCall(NamedTuple):
    """Attend to a window, some distant keys and the sinks in one softmax, and return `[B, S, N, Dv]`.

    The queries are the last tokens of `near`, as in an `AttentionCall`, and each sees `window` of those.
    Without a window, `near` is the distant keys. Index n in `chosen` stands for the `run` distant keys from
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
