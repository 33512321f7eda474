"""A patched indexer makes its queries and keys as before, and our `Selector` scores and chooses them."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import has_hooks
from layers.attention.sparse import Selector
from layers.backends.ops import Keys, Places
from layers.hf.classes import own_class
from layers.hf.stand_ins import Adapter, CacheTap, by_name, run_own
from layers.hf.token_counts import TokenCounts

_shared_selector = functools.lru_cache(maxsize=64)(Selector)


class _ScoringReachedError(Exception):
    """This ends an indexer's own `forward` where it would score every key. It carries the queries."""


class _UnscoredKeys:
    """An indexer gets this for its keys, which it only reshapes before it multiplies its queries by them."""

    def __init__(self, keys: Tensor) -> None:
        pass

    def _same(self, *args: object) -> "_UnscoredKeys":
        return self

    transpose = float = unsqueeze = _same

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.matmul:
            return NotImplemented
        raise _ScoringReachedError(args[0])


def _queries_and_keys(indexer: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Update the cache, and return the queries, `[B, S, N, D]`, and all keys so far, `[B, entries, D]`."""
    tap = CacheTap(arguments.get("cache"), _UnscoredKeys)
    try:
        run_own(indexer, arguments | {"cache": tap})
    except _ScoringReachedError as reached:
        return reached.args[0], tap.keys
    raise RuntimeError(f"expected {type(indexer).__name__} to score the keys of its cache; unpatch the model")


def places_of(seen: Tensor, most: int) -> Places:
    """Place queries that see `seen` tokens, `[B, S]`. No count can lead a kernel past `most` of them."""
    rows = torch.arange(len(seen), device=seen.device)[:, None].expand_as(seen)
    return Places(rows, seen.long().clamp(0, most) - 1)


def _best_groups(
    query: Tensor, weights: Tensor | None, keys: Tensor, counts: TokenCounts, budget: int, rate: int
) -> Tensor:
    """Choose among each document's finished groups of `rate` tokens. The rest of `[B, S, K]` is -1."""
    selector, parts = _shared_selector(budget, None), []
    for start, end, first in counts.documents():
        own = keys[:, first // rate :, None]
        own = own[:, : max(1, (end - start) // rate)] if counts.packed else own
        places = places_of(counts.seen[:, start:end] - first, own.shape[1] * rate)
        head_weights = None if weights is None else weights[:, start:end]
        best = selector.choose(selector.call(query[:, start:end], head_weights, Keys(own, own), places, rate))
        parts.append((best + first // rate).where(best >= 0, -1) if first else best)
    if len(parts) == 1:
        return parts[0]
    width = max(part.shape[2] for part in parts)
    return torch.cat([F.pad(part, (0, width - part.shape[2]), value=-1) for part in parts], dim=1)


def _choose(indexer: Any, arguments: dict[str, Any]) -> Tensor:
    hidden, (query, keys) = arguments["hidden_states"], _queries_and_keys(indexer, arguments)
    counts = TokenCounts(arguments["attention_mask"].to(query.device), query.shape[1])
    if hasattr(indexer, "scorer"):  # DeepSeek-V4 attends to the groups themselves
        weights = indexer.scorer.weights_proj(hidden)
        return _best_groups(query, weights, keys, counts, indexer.index_topk, indexer.compress_rate).long()
    if hasattr(indexer, "weights_proj"):  # DeepSeek-V3.2 has a key for each token
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
        best = _best_groups(query, weights, keys, counts, indexer.index_topk, 1)
        return counts.slots_of(best, keys.shape[1])
    # Qwen4 attends to the tokens of its best groups, and to those of its own unfinished one.
    rate, seen = indexer.compress_ratio, counts.seen[..., None].int()
    best = _best_groups(query, None, keys, counts, indexer.token_budget // rate, rate)
    offsets = torch.arange(rate, dtype=torch.int32, device=best.device)
    ranks = (torch.cat((best, seen // rate), dim=2)[..., None] * rate + offsets).flatten(2)[..., :-1]
    return counts.slots_of(ranks.where((ranks >= 0) & (ranks < seen), -1), keys.shape[1] * rate)


class IndexerAdapter(Adapter):
    def forward(self, *args: Any, ropewalk: bool = False, **kwargs: Any) -> Tensor:
        """Return transformers' indices, `[B, S, K]`, in any order. Only our attention passes `ropewalk`."""
        scorer = getattr(self, "scorer", None)
        if not ropewalk or (scorer is not None and has_hooks(scorer)):  # such a hook is there for the scores
            return own_class(self).forward(self, *args, **kwargs)
        with torch.no_grad():
            return _choose(self, by_name(self, args, kwargs))
