"""Sliding-window attention."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from layers import backends, checks
from layers.attention.cache import KVCache
from layers.attention.kept import find_kept
from layers.backends.calls import Attention, Keys, needs_gradient

Runner = Callable[[Attention, str | None], Any]  # runs a call, or explains it


class SlidingWindowAttention(nn.Module):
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
        self.num_heads = checks.integer("num_heads", num_heads)
        self.head_size = checks.integer("head_size", head_size)
        self.window = None if window is None else checks.integer("window", window)
        self.num_kv_heads = (
            self.num_heads if num_kv_heads is None else checks.integer("num_kv_heads", num_kv_heads)
        )
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"num_heads must be a multiple of num_kv_heads {num_kv_heads}, got {num_heads}")
        self.scale = self.head_size**-0.5 if scale is None else checks.positive("scale", scale, or_zero=True)
        checks.one_of("causal", causal, (True, False))
        self.causal = bool(causal)
        self.softcap = None if softcap is None else checks.positive("softcap", softcap)
        self.keep_first = checks.integer("keep_first", keep_first, 0)
        self.dropout = checks.positive("dropout", dropout, or_zero=True)
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {dropout}")
        self.backend = backends.check_name(backend)
        self.sinks = nn.Parameter(torch.zeros(self.num_heads)) if learned_sinks else None

    def new_cache(self, *, rollback: int = 0, max_length: int | None = None) -> KVCache:
        """An empty cache of at most `window + rollback + keep_first` tokens, rounded up to a block.

        `rollback` is how far a windowed cache can rewind. `max_length` fixes the storage, for compiled
        decoding; it limits the length only when there is no window.
        """
        cache = KVCache(self.window, self._kept_count(), rollback, max_length)
        self._check_cached_call(cache, None)
        return cache

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        cache: KVCache | None = None,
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
            cache: Continued, and extended by these keys and values. For inference only.
            key_mask: `[B, S]` or `[T]`, true or 1 for a real token. The cache remembers it.
            cu_seqlens: `[sequences + 1]`, the running totals of packed keys from 0 to T.
            kept_query: As `query`. Scores the first tokens once they have left the window.
        """
        call = self._plan(query, key, value, cache, key_mask, cu_seqlens, kept_query, self.sinks)
        if call.query.numel() == 0:
            empty = query[..., :1] * (key.sum() + value.sum())  # so that backward still reaches all three
            return empty.expand(*query.shape[:-1], value.shape[-1]).to(call.query.dtype)
        output = self._attend(call) if cache is None else self._attend_cached(call, cache)
        return output if query.dim() == 4 else output[0]

    def explain(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        cache: KVCache | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        kept_query: Tensor | None = None,
    ) -> str:
        """Names the operator that `forward` would use, and why each faster one is passed over."""
        call = self._plan(query, key, value, cache, key_mask, cu_seqlens, kept_query, self.sinks)
        if call.query.numel() == 0:
            return "uses no operator: there are no queries"
        return (
            self._attend(call, backends.explain)
            if cache is None
            else self._attend_cached(call, cache.clone(), backends.explain)
        )

    def extra_repr(self) -> str:
        names = "num_heads", "head_size", "window", "num_kv_heads"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _kept_count(self) -> int:
        return 0 if self.window is None else self.keep_first

    def _attend(self, call: Attention, run: Runner = backends.run) -> Any:
        if self._kept_count():
            call = call._replace(
                keys=call.keys._replace(kept=find_kept(call.keys, self.keep_first, call.bounds))
            )
        return run(call, self.backend)

    def _attend_cached(self, call: Attention, cache: KVCache, run: Runner = backends.run) -> Any:
        key, value, mask = call.keys[:3]
        ring = cache._admit(key, value, self.window, self._kept_count())
        if not cache._can_write_first(ring, key.shape[1]):
            output = self._attend(call._replace(keys=cache._joined(ring, key, value, mask)), run)
            ring.append(key, value, mask, self.backend)
            return output
        ring.append(key, value, mask, self.backend)
        try:
            return run(Attention(call.query, ring.view(), *call[2:]), self.backend)
        except BaseException:
            cache._truncate(ring.length - key.shape[1])
            raise

    def _plan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache | None,
        mask: Tensor | None,
        cu_seqlens: Tensor | None,
        kept_query: Tensor | None,
        sinks: Tensor | None,
    ) -> Attention:
        """The checked call over just these tokens, with packed ones as a batch of one row."""
        query, key, value, kept_query = _of_one_dtype(query, key, value, kept_query)
        self._check_shapes(query, key, value, kept_query, cached=cache is not None)
        packed = query.dim() == 3
        if cache is not None:
            self._check_cached_call(cache, cu_seqlens, query, key, value, kept_query)
            sinks = None if sinks is None else sinks.detach()
        if sinks is not None and (sinks.shape != (self.num_heads,) or sinks.device != query.device):
            raise ValueError(
                f"sinks must be [{self.num_heads}] on {query.device}, got {checks.describe(sinks)}"
            )
        if packed:
            query, key, value = query[None], key[None], value[None]
            kept_query = None if kept_query is None else kept_query[None]
            mask = mask[None] if isinstance(mask, Tensor) and mask.dim() == 1 else mask
        elif cu_seqlens is not None:
            raise ValueError(
                f"cu_seqlens needs packed [T, N, D] tensors, got a query of shape {list(query.shape)}"
            )
        length = key.shape[1]
        if mask is not None:
            mask = checks.token_mask("key_mask", mask, (key.shape[0], length), key.device)
        bounds = None if cu_seqlens is None else _bounds(cu_seqlens, length)
        dropout = self.dropout if self.training else 0.0
        keys = Keys(key, value, mask, length)
        return Attention(
            query,
            keys,
            self.window,
            self.causal,
            self.scale,
            self.softcap,
            dropout,
            sinks,
            kept_query,
            bounds,
        )

    def _check_cached_call(self, cache: KVCache, cu_seqlens: Tensor | None, *inputs: Tensor | None) -> None:
        if not isinstance(cache, KVCache):
            raise ValueError(f"cache must be a KVCache from new_cache(), got {type(cache).__name__}")
        if not self.causal:
            raise ValueError("a cache needs causal=True: earlier outputs could not see later keys")
        if cu_seqlens is not None:
            raise ValueError("a cache cannot be used with cu_seqlens; pad the batch and pass key_mask")
        if needs_gradient(*inputs):
            raise ValueError("a cache is for inference, but the inputs need gradients; use torch.no_grad()")

    def _check_shapes(
        self, query: Tensor, key: Tensor, value: Tensor, kept_query: Tensor | None, cached: bool
    ) -> None:
        q, k, v = query.shape, key.shape, value.shape
        if len(q) not in (3, 4) or q[-2] != self.num_heads or q[-1] != self.head_size:
            heads = f"{self.num_heads}, {self.head_size}"
            raise ValueError(f"query must have shape [B, S, {heads}] or [T, {heads}], got {list(q)}")
        if len(k) != len(q) or k[-2] != self.num_kv_heads or k[-1] != q[-1] or (len(q) == 4 and k[0] != q[0]):
            wanted = ", ".join(map(str, [*q[:-3], "S", self.num_kv_heads, self.head_size]))
            raise ValueError(f"key must have shape [{wanted}], got {list(k)}")
        if v != k and (v[:-1] != k[:-1] or v[-1] == 0):
            raise ValueError(
                f"value must have the key's shape {list(k)} but for the head size, got {list(v)}"
            )
        if k[-3] < q[-3] or (cached and k[-3] != q[-3]):
            wanted = "with a cache there must be one key per query" if cached else "each query needs its key"
            raise ValueError(f"{wanted}, got {q[-3]} queries and {k[-3]} keys")
        if kept_query is not None and not self.keep_first:
            raise ValueError("kept_query needs keep_first above 0, got keep_first=0")
        if kept_query is not None and kept_query.shape != q:
            raise ValueError(
                f"kept_query must have the query's shape {list(q)}, got {list(kept_query.shape)}"
            )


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
    output = layer._attend(layer._plan(query, key, value, None, key_mask, cu_seqlens, None, sinks))
    return output if query.dim() == 4 else output[0]


def _of_one_dtype(
    query: Tensor, key: Tensor, value: Tensor, kept_query: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Checks dtypes and devices. Only autocast may mix dtypes, and then its own is used."""
    checks.float_tensor("query", query)
    dtype, device, mixed = query.dtype, query.device, False
    for name, other in (
        ("key", key),
        ("value", value),
        ("kept_query", query if kept_query is None else kept_query),
    ):
        if other is query or (isinstance(other, Tensor) and other.dtype == dtype and other.device == device):
            continue
        checks.float_tensor(name, other)
        if other.device != device or not torch.is_autocast_enabled(device.type):
            raise ValueError(
                f"{name} must be {dtype} on {device} like the query, got {checks.describe(other)}"
            )
        mixed = True
    if not mixed:
        return query, key, value, kept_query
    dtype = torch.get_autocast_dtype(device.type)
    return (
        query.to(dtype),
        key.to(dtype),
        value.to(dtype),
        None if kept_query is None else kept_query.to(dtype),
    )


def _bounds(cu_seqlens: Tensor, length: int) -> list[int]:
    checks.integer_tensor("cu_seqlens", cu_seqlens)
    bounds = cu_seqlens.tolist()
    if (
        cu_seqlens.dim() != 1
        or bounds[:1] != [0]
        or bounds[-1] != length
        or any(a > b for a, b in pairwise(bounds))
    ):
        raise ValueError(f"cu_seqlens must rise from 0 to the {length} keys, got {cu_seqlens}")
    return bounds
