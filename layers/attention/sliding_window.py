"""Sliding-window attention."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from layers import backends
from layers._support import checks
from layers._support.cu_seqlens import checked_cu_seqlens
from layers._support.fast_path import replay_safe
from layers._support.torch_state import readable
from layers.attention.arguments import (
    check_groups,
    check_keys,
    check_query,
    of_one_dtype,
    score_settings,
)
from layers.backends.ops import AttentionCall, Keys, StoreCall
from layers.cache.keep_first import find_kept
from layers.cache.kv_cache import KVCache
from layers.cache.paged_kv import PagedKV, checked_keys
from layers.cache.step_metadata import LayerCache
from layers.cache.storage import Kind
from layers.settings import Check, Configured, count, flag, not_negative, optional, probability


class Found(NamedTuple):
    """Keys that a caller inside this package has stored and checked itself, for a query of this `shape`."""

    keys: Keys
    shape: tuple[int, ...]  # [B, S, N, D]


AnyCache = KVCache | PagedKV | LayerCache | Found
Runner = Callable[[AttentionCall, str | None], Any]  # runs a call, or explains it


@replay_safe
class SlidingWindowAttention(Configured):
    """Attention in which query i sees the keys `i - window < j <= i`, at a cost of tokens times window.

    Args:
        num_heads: Query heads, N.
        head_size: Channels of a query or key head, D. Values may have another size.
        window: How many keys a query sees, its own included. None is full attention.
        num_kv_heads: Query head h reads KV head `h // (num_heads // num_kv_heads)`. Defaults to N.
        scale: Of the scores. Defaults to `head_size ** -0.5`.
        causal: If false, query i sees `|i - j| < window`.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        learned_sinks: Adds the parameter `sinks`, `[N]`: one extra logit in each softmax.
        keep_first: Also keeps this many of each sequence's first real tokens visible.
        dropout: Probability of dropping a weight, in training mode.
        backend: "reference", "cpu", "cuda" or "npu". The default follows the tensors' device.
    """

    sinks: nn.Parameter | None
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

    def new_cache(
        self, *, rollback: int = 0, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> KVCache:
        """An empty cache of at most `window + rollback` tokens, rounded up to a page, plus `keep_first`.

        `rollback` is how far a windowed cache can rewind. `max_length` fixes the storage, for compiled
        decoding; it limits the length only when there is no window. `dtype` is that of the storage, and
        defaults to that of the first keys.
        """
        _check_cached_call(self)
        return KVCache(*kind_of(self), rollback, max_length, dtype=dtype, backend=self.backend)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        *,
        cache: AnyCache | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        kept_query: Tensor | None = None,
    ) -> Tensor:
        """Gives the query's shape, with the values' head size. A query that sees no key gives zeros.

        Args:
            query: `[B, Sq, N, D]`, or packed `[Tq, N, D]`.
            key: `[B, S, Nkv, D]` or `[T, Nkv, D]`. Without a cache there may be more keys than queries,
                which are then the last tokens.
            value: As `key`, with any head size.
            cache: Continued, and extended by these keys and values. For inference only. With a
                `PagedKV`, a key and a value of None say that they are in its pages already.
            key_mask: `[B, S]` or `[T]`, true or 1 for a real token. The cache remembers it.
            cu_seqlens: `[sequences + 1]`, the running totals of packed keys from 0 to T. With
                a `PagedKV`, those of the queries.
            kept_query: As `query`. Scores the first tokens once they have left the window.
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
        cache: AnyCache | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        kept_query: Tensor | None = None,
    ) -> str:
        """Names the operator that `forward` would use, and why each faster one is passed over."""
        cache = cache.clone() if isinstance(cache, KVCache) else cache
        return _run(
            backends.explain, self, query, key, value, self.sinks, cache, key_mask, cu_seqlens, kept_query
        )

    def extra_repr(self) -> str:
        names = "num_heads", "head_size", "window", "num_kv_heads"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def kind_of(layer: SlidingWindowAttention) -> Kind:
    return Kind(layer.window, 0 if layer.window is None else layer.keep_first)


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
    """`layer.forward`, for a caller that holds the sinks itself."""
    return _run(backends.run, layer, query, key, value, sinks, None, key_mask, cu_seqlens, None)


def _run(
    run: Runner, layer: SlidingWindowAttention, query: Tensor, key: Any, value: Any, sinks: Tensor | None,
    cache: AnyCache | None, mask: Tensor | None, cu_seqlens: Tensor | None, kept_query: Tensor | None,
) -> Any:  # fmt: skip
    """Checks a call, finds its keys, and hands it to `run`. Packed tokens are a batch of one row."""
    query, key, value, kept_query = _checked_tensors(layer, query, key, value, kept_query, cache)
    if sinks is not None and (sinks.shape != (layer.num_heads,) or sinks.device != query.device):
        raise ValueError(f"sinks must be [{layer.num_heads}] on {query.device}, got {checks.describe(sinks)}")
    if cache is not None:
        _check_cached_call(layer, query, key, value, kept_query)
        sinks = None if sinks is None else sinks.detach()
    scale, softcap = score_settings(layer.scale, layer.softcap, query.dtype)
    packed = query.dim() == 3
    if packed:
        query = query[None]
        key, value, kept_query = (x if x is None else x[None] for x in (key, value, kept_query))
        mask = mask[None] if isinstance(mask, Tensor) and mask.dim() == 1 else mask
    elif cu_seqlens is not None:
        raise ValueError(
            f"cu_seqlens needs packed [T, N, D] tensors, got a query of shape {list(query.shape)}"
        )

    step = cu_seqlens_k = None
    if isinstance(cache, PagedKV):
        keys = _callers_pages(layer, cache, query, value, mask, cu_seqlens)
    elif isinstance(cache, (LayerCache, Found)) and mask is not None:
        raise ValueError(
            "a decoder's step is planned with its attention_mask, so its layers take no key_mask"
        )
    elif isinstance(cache, Found):
        if query.shape != cache.shape:
            raise ValueError(
                f"the keys are for a query of shape {list(cache.shape)}, got {list(query.shape)}"
            )
        keys = cache.keys
    else:
        if cache is not None and cu_seqlens is not None:
            raise ValueError("a KVCache cannot be used with cu_seqlens; pass key_mask, or use a PagedKV")
        mask = None if mask is None else checks.token_mask("key_mask", mask, key.shape[:2], key.device)
        keys = Keys(key, value, mask)
        cu_seqlens_k = None if cu_seqlens is None else checked_cu_seqlens(cu_seqlens, key.shape[1])

    if query.numel() == 0:
        if run is not backends.run:
            return "uses no operator: there are no queries"
        # Made from all three, so that a backward still reaches them.
        empty = query[..., :1] * (1 if key is None else key.sum() + value.sum())
        output = empty.expand(*query.shape[:-1], keys.value.shape[-1]).to(query.dtype)
        return output[0] if packed else output

    if isinstance(cache, KVCache):
        step = cache.manager.plan(key, mask)
        keys = step.layer(0).extend(kind_of(layer), key, value, layer.backend)
    elif isinstance(cache, LayerCache):
        keys = cache.extend(kind_of(layer), key, value, layer.backend)
    elif isinstance(cache, PagedKV) and key is not None and run is backends.run:
        backends.run(StoreCall(key, value, keys), layer.backend)
        if readable(key):
            torch.autograd.graph.increment_version(keys[:2])
    elif cache is None and kind_of(layer).keep_first:
        keys = keys._replace(kept=find_kept(keys, layer.keep_first, cu_seqlens_k))
    options = layer.window, layer.causal, scale, softcap, layer.dropout if layer.training else 0.0
    output = run(AttentionCall(query, keys, *options, sinks, kept_query, cu_seqlens_k), layer.backend)
    if isinstance(cache, KVCache) and step is not None:
        cache.manager.commit(step)
    return output.squeeze(0) if packed and run is backends.run else output  # indexing would copy the gradient


def _checked_tensors(
    layer: SlidingWindowAttention,
    query: Tensor,
    key: Any,
    value: Any,
    kept_query: Tensor | None,
    cache: object,
) -> tuple[Tensor, Any, Any, Tensor | None]:
    # Tensor parallelism assigns the two one after the other, so only a call can check them together.
    check_groups(layer.num_heads, layer.num_kv_heads)
    if cache is not None and not isinstance(cache, (KVCache, PagedKV, LayerCache, Found)):
        raise ValueError(f"cache must be a KVCache from new_cache() or a PagedKV, got {type(cache).__name__}")
    if key is None and value is None and isinstance(cache, (PagedKV, Found)):
        checks.float_tensor("query", query)
    elif kept_query is None:
        query, key, value = of_one_dtype(query, key=key, value=value)
    else:
        query, key, value, kept_query = of_one_dtype(query, key=key, value=value, kept_query=kept_query)
    check_query(query, kept_query, layer.num_heads, layer.head_size, layer.keep_first)
    if key is not None:
        check_keys(query, key, value, layer.num_kv_heads, cached=cache is not None)
    return query, key, value, kept_query


def _check_cached_call(layer: SlidingWindowAttention, *inputs: Tensor | None) -> None:
    if not layer.causal:
        raise ValueError("a cache needs causal=True: earlier outputs could not see later keys")
    checks.no_gradient(*inputs)


def _callers_pages(
    layer: SlidingWindowAttention, cache: PagedKV, query: Tensor, value: Tensor | None, mask: Tensor | None,
    cu_seqlens: Tensor | None,
) -> Keys:  # fmt: skip
    if mask is not None:
        raise ValueError("a PagedKV takes no key_mask: its rows have their own lengths")
    if kind_of(layer).keep_first:
        raise ValueError(
            f"a PagedKV cannot keep tokens outside the window, got keep_first={layer.keep_first}"
        )
    keys = checked_keys(cache, query, cu_seqlens, layer.window)
    checks.no_gradient(keys.key, keys.value)
    wanted = layer.num_kv_heads, layer.head_size, (keys.value if value is None else value).shape[3]
    if (*keys.key.shape[2:], keys.value.shape[3]) != wanted:
        raise ValueError(
            "the pages must hold {} KV heads of {} with values of {}, ".format(*wanted)
            + f"got {list(keys.key.shape)} and {list(keys.value.shape)}"
        )
    return keys
