"""This is flash-attn 2's function for decoding over a cache that the caller owns."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from layers import backends
from layers._support import checks
from layers.attention.arguments import check_keys, of_one_dtype
from layers.backends.ops import NOWHERE, Keys, RotaryCall
from layers.cache.paged_kv import check_indices, check_pages, store
from layers.functional.flash_call import call_of, check_axes, run
from layers.functional.flash_pages import Rows, over_pages
from layers.settings import flag


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the cache in place, attend `q` to it, and return `[B, Sq, N, Dv]`.

    A length or an index outside the cache is a `ValueError`, and nothing is written. The result has no
    gradient. The options that are not listed here are those of `flash_attn_func`.

    Args:
        q: `[B, Sq, N, D]`.
        k_cache: `[rows, most tokens, Nkv, D]`, or with `block_table` `[pages, page_size, Nkv, D]`.
        v_cache: The same as `k_cache`, but with any head size.
        k: `[B, new tokens, Nkv, D]`, which is written from slot `cache_seqlens` on. So is `v`.
        rotary_cos: `[positions, rotary_dim / 2]`, like `rotary_sin`. They rotate `k` and `q` at the
            positions from `cache_seqlens` on. If there is neither a window nor `causal`, all of a row's
            queries take the first of those positions.
        cache_seqlens: An integer or `[B]`, the slots in use before the call, padding included. None is
            all of them. It is not advanced.
        cache_batch_idx: `[B]`, the rows of the cache to use. Defaults to the first B.
        cache_leftpad: `[B]`, how many of each row's first slots are padding.
        block_table: `[B, most pages]`. Slot j of row b is in page `block_table[b, j // page_size]`.
        rotary_interleaved: Pairs adjacent channels, rather than the two halves of `rotary_dim`.
        num_splits: Tunes a GPU's launch in flash-attn. It is not read.
        return_softmax_lse: Also returns the log-sum-exp, `[B, N, Sq]`.
    """
    check_axes(("B", "S", "N", "D"), q=q)
    check_pages(k_cache, v_cache, q.device, ("k_cache", "v_cache"))
    if k is not None or v is not None:
        q, k, v = of_one_dtype(q, k=k, v=v)
        check_keys(q, k, v, k_cache.shape[2])
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must say where k and v are written, got None")
    options = softmax_scale, causal, window_size, softcap, alibi_slopes, return_softmax_lse
    call = call_of(q, Keys(k_cache, v_cache), q.shape[0], 0.0, *options)
    rows = _rows(q.shape[0], k_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    added = 0 if k is None else k.shape[1]
    query_positions = q.shape[1] if causal or max(window_size) >= 0 else 1
    if rotary_cos is not None or rotary_sin is not None:
        length = _checked_rotary_length(rotary_cos, rotary_sin, q, k)
        rows = rows._replace(most_for_rotary=length - max(added, query_positions))
    call = over_pages(call, rows._replace(added=added))

    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            assert call.keys.paging is not None
            firsts = call.keys.paging.lengths - added
            angles = rotary_cos, rotary_sin, firsts, flag("rotary_interleaved", rotary_interleaved)
            call, k = call._replace(query=_rotated(q, query_positions, *angles)), _rotated(k, added, *angles)
        store(k, v, call.keys, None)
    output, lse = run(call)
    return output if lse is None else (output, lse)


def _rows(
    batch: int, k_cache: Tensor, lengths: Any, batch_idx: Tensor | None, leftpad: Tensor | None,
    table: Tensor | None,
) -> Rows:  # fmt: skip
    """Check the shapes and dtypes of the arguments that describe the rows, and fill in their defaults."""
    if table is not None:
        check_indices("block_table", table, 2, batch)
        if batch_idx is not None:
            raise ValueError("cache_batch_idx must be None with a block_table; select the table's rows")
    elif batch_idx is not None:
        check_indices("cache_batch_idx", table := batch_idx, 1, batch)
    elif batch <= k_cache.shape[0]:
        table = torch.arange(batch, device="cpu")
    else:
        raise ValueError(f"k_cache must have a row for each of the {batch} in q, got {list(k_cache.shape)}")
    if lengths is None:
        lengths = k_cache.shape[1] * (table.shape[1] if table.dim() == 2 else 1)
    if isinstance(lengths, (int, Integral)):
        if not -NOWHERE <= lengths <= NOWHERE:  # type: ignore[operator]
            raise ValueError(f"cache_seqlens must be a length within the cache, got {lengths}")
        lengths = torch.full((batch,), lengths, dtype=torch.long, device="cpu")  # type: ignore[arg-type]
    check_indices("cache_seqlens", lengths, 1, batch)
    if leftpad is not None:
        check_indices("cache_leftpad", leftpad, 1, batch)
    return Rows(table, lengths, leftpad)


def _checked_rotary_length(cos: Any, sin: Any, q: Tensor, k: Tensor | None) -> int:
    if k is None:
        raise ValueError("rotary_cos and rotary_sin need k and v, got None")
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        checks.float_tensor(name, table)
        fits = table.dim() == 2 and 0 < 2 * table.shape[1] <= q.shape[3]
        if not fits or table.shape != cos.shape or table.device != q.device:
            raise ValueError(
                f"rotary_cos and rotary_sin must both be [positions, at most {q.shape[3] // 2}] on "
                f"{q.device}, got {name} {checks.describe(table)}"
            )
    return cos.shape[0]


def _rotated(x: Tensor, count: int, cos: Tensor, sin: Tensor, firsts: Tensor, interleaved: bool) -> Tensor:
    """Rotate `[B, S, N, D]` at `count` positions from `firsts` on. If `count` is 1, all take the same."""
    positions = (firsts[:, None] + torch.arange(count, device=x.device)).expand(x.shape[:2])
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions].to(wide).repeat(1, 1, 2) for table in (cos, sin))
    return backends.run(RotaryCall(x, None, x.shape[3], interleaved, False, cos, sin), None)[0]
