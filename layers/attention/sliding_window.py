"""Sliding-window attention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers import backends
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.attention.arguments import (
    check_groups,
    check_keys,
    check_query,
    check_slopes,
    of_one_dtype,
    score_settings,
    stored_slopes,
)
from layers.attention.dispatch import Dispatch, attend
from layers.backends.ops import AttentionCall
from layers.cache.protocol import Cache, open_step
from layers.cache.spec import CacheSpec, KVSpec, Retention
from layers.cached_layer import CachedLayer
from layers.settings import Check, count, flag, not_negative, optional, probability

_CACHE_IS_CAUSAL = "a cache needs causal=True: earlier outputs could not see later keys"


@replay_safe
class SlidingWindowAttention(CachedLayer):
    """Lets query i see the keys `i - window < j <= i`, at a cost of tokens times window.

    Args:
        num_heads: The number of query heads, N.
        head_size: The channels of a query or key head, D. Values may have another size.
        window: How many keys a query sees, its own included. None is full attention.
        num_kv_heads: Query head h reads KV head `h // (num_heads // num_kv_heads)`. Defaults to N.
        scale: Multiplies the scores before the softmax. Defaults to `head_size ** -0.5`.
        causal: If false, query i sees `|i - j| < window`, and there may be more queries than keys.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        learned_sinks: Adds the parameter `sinks`, `[N]`: one extra logit in each softmax.
        keep_first: Also keeps this many of each sequence's first real tokens visible.
        dropout: The probability of dropping a weight, in training mode.
        alibi_slopes: `[N]`. After the soft cap, the scores of head h lose `alibi_slopes[h] * |i - j|`.
        backend: "reference", "cpu", "cuda" or "npu". The default follows the tensors' device.
    """

    sinks: nn.Parameter | None
    alibi_slopes: Tensor | None  # not a buffer, which a cast would round and `to_empty` would lose
    _fixed = ("head_size",)  # the default scale comes from it
    _checks: ClassVar[Mapping[str, Check]] = {
        "num_heads": checks.integer,
        "num_kv_heads": checks.integer,
        "window": optional(checks.integer),
        "scale": not_negative,
        "causal": flag,
        "softcap": optional(checks.positive),
        "keep_first": count,
        "dropout": probability,
        "alibi_slopes": optional(stored_slopes),
    }

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        window: int | None = None,
        *,
        num_kv_heads: int | None = None,
        scale: float | None = None,
        causal: bool = True,
        softcap: float | None = None,
        learned_sinks: bool = False,
        keep_first: int = 0,
        dropout: float = 0.0,
        alibi_slopes: Tensor | Sequence[float] | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.num_heads, self.head_size = num_heads, checks.integer("head_size", head_size)
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        check_groups(self.num_heads, self.num_kv_heads)
        self.scale = self.head_size**-0.5 if scale is None else scale
        self.window, self.causal, self.softcap, self.keep_first = window, causal, softcap, keep_first
        self.dropout, self.backend = dropout, backend
        self.sinks = nn.Parameter(torch.zeros(self.num_heads)) if learned_sinks else None
        self.alibi_slopes = alibi_slopes  # type: ignore[assignment]
        if self.alibi_slopes is not None:
            check_slopes(self.alibi_slopes, self.num_heads)

    def reset_parameters(self) -> None:
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def cache_spec(self) -> CacheSpec:
        """Declare `window + rollback` tokens, rounded up to a page, plus `keep_first`."""
        if not self.causal:
            raise ValueError(_CACHE_IS_CAUSAL)
        return {"kv": KVSpec(self.backend, self.retention())}

    def retention(self) -> Retention:
        return Retention(self.window, 0 if self.window is None else self.keep_first)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        *,
        cache: Cache | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        kept_query: Tensor | None = None,
    ) -> Tensor:
        """Return the query's shape, with the values' head size. A query that sees no key gives zeros.

        Args:
            query: `[B, Sq, N, D]`, or packed `[Tq, N, D]`.
            key: `[B, S, Nkv, D]` or `[T, Nkv, D]`. Without a cache there may be more keys than queries,
                which are then the last tokens. With `causal=False` and no `cu_seqlens`, there may be fewer.
            value: The same as `key`, but with any head size.
            cache: Continued, and extended by these keys and values. For inference only. With a
                `PagedKV`, a key and a value of None say that they are in its pages already.
            key_mask: `[B, S]` or `[T]`, true or 1 for a real token. The cache remembers it.
            cu_seqlens: `[sequences + 1]`, the boundaries of packed keys from 0 to T. With
                a `PagedKV`, those of the queries.
            kept_query: Shaped like `query`. It scores the first tokens once they have left the window.
        """
        return _run(
            backends.run, self, query, key, value, self.sinks, cache, key_mask, cu_seqlens, kept_query
        )

    def explain(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        *,
        cache: Cache | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        kept_query: Tensor | None = None,
    ) -> str:
        """Name the operator that `forward` would use, and why each faster one is passed over."""
        cache = cache.scratch() if isinstance(cache, Cache) else cache
        return _run(
            backends.explain, self, query, key, value, self.sinks, cache, key_mask, cu_seqlens, kept_query
        )

    def extra_repr(self) -> str:
        names = "num_heads", "head_size", "window", "num_kv_heads"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the slopes follow the module to a device, so that no call has to copy them."""
        if self.alibi_slopes is not None and not (moved := fn(self.alibi_slopes)).is_meta:
            self.alibi_slopes = self.alibi_slopes.to(moved.device)
        return super()._apply(fn, recurse)


def attend_with_sinks(
    layer: SlidingWindowAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    *,
    key_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Run `layer` for a caller that holds the sinks itself."""
    return _run(backends.run, layer, query, key, value, sinks, None, key_mask, cu_seqlens, None)


def _run(
    run: Dispatch, layer: SlidingWindowAttention, query: Tensor, key: Any, value: Any, sinks: Tensor | None,
    cache: Cache | None, mask: Tensor | None, cu_seqlens: Tensor | None, kept_query: Tensor | None,
) -> Any:  # fmt: skip
    """Check a call, find its keys, and hand it to `run`. Packed tokens become a batch of one row."""
    query, key, value, kept_query = _checked_tensors(layer, query, key, value, kept_query)
    if sinks is not None and (sinks.shape != (layer.num_heads,) or sinks.device != query.device):
        raise ValueError(f"sinks must be [{layer.num_heads}] on {query.device}, got {checks.describe(sinks)}")
    if (slopes := layer.alibi_slopes) is not None:
        check_slopes(slopes, layer.num_heads)
        slopes = slopes.to(query.device)
    scale, softcap = score_settings(layer.scale, layer.softcap, query.dtype)
    packed = query.dim() == 3
    if packed:
        query = query[None]
        key, value, kept_query = (x if x is None else x[None] for x in (key, value, kept_query))
        mask = mask[None] if isinstance(mask, Tensor) and mask.dim() == 1 else mask
    elif cu_seqlens is not None and query.shape[0] != 1:
        raise ValueError(
            f"cu_seqlens needs packed [T, N, D] tensors or a batch of one row, got {list(query.shape)}"
        )
    if (layer.causal or cu_seqlens is not None) and key is not None and key.shape[1] < query.shape[1]:
        raise ValueError(
            "with causal=True or cu_seqlens each query needs its key, "
            f"got {query.shape[1]} queries and {key.shape[1]} keys"
        )

    with open_step(cache, query if key is None else key, mask, cu_seqlens) as step:
        if step.owner is not None:
            _check_cached(layer, query, key, kept_query)
            sinks = None if sinks is None else sinks.detach()
        if key is not None:
            keys = step["kv"].append(key, value, layer.retention(), layer.backend)
        elif (keys := step.find(layer.retention())).key.shape[2:] != (layer.num_kv_heads, layer.head_size):
            raise ValueError(
                f"the pages must hold {layer.num_kv_heads} KV heads of {layer.head_size}, "
                f"got {list(keys.key.shape)}"
            )
        options = layer.window, layer.causal, scale, softcap, layer.dropout if layer.training else 0.0
        call = AttentionCall(query, keys, *options, sinks, kept_query, step.cu_seqlens, None, None, slopes)
        output = attend(run, call, layer.backend)
    return output.squeeze(0) if packed and run is backends.run else output  # indexing would copy the gradient


def _checked_tensors(
    layer: SlidingWindowAttention, query: Tensor, key: Any, value: Any, kept_query: Tensor | None
) -> tuple[Tensor, Any, Any, Tensor | None]:
    # Tensor parallelism assigns the two one after the other, so only a call can check them together.
    check_groups(layer.num_heads, layer.num_kv_heads)
    if key is None and value is None:
        checks.float_tensor("query", query)
    elif kept_query is None:
        query, key, value = of_one_dtype(query, key=key, value=value)
    else:
        query, key, value, kept_query = of_one_dtype(query, key=key, value=value, kept_query=kept_query)
    check_query(query, kept_query, layer.num_heads, layer.head_size, layer.keep_first)
    if key is not None:
        check_keys(query, key, value, layer.num_kv_heads)
    return query, key, value, kept_query


def _check_cached(
    layer: SlidingWindowAttention, query: Tensor, key: Tensor | None, kept_query: Tensor | None
) -> None:
    if not layer.causal:
        raise ValueError(_CACHE_IS_CAUSAL)
    checks.no_gradient(query, kept_query)
    if key is not None and key.shape[1] != query.shape[1]:
        raise ValueError(
            "with a cache there must be one key per query, "
            f"got {query.shape[1]} queries and {key.shape[1]} keys"
        )
