"""Window attention in prefill and in decode."""

import sys
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Row, agree, best_times, peak_bytes, race
from benchmarks.targets import on_bfloat16_units
from layers import KVCache, SlidingWindowAttention
from layers.functional import flash_attn_func

WINDOW = 512
LAYER = SlidingWindowAttention(8, 128, WINDOW, num_kv_heads=2)


def prefill_inputs(tokens: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.randn(1, tokens, heads, 128, dtype=dtype) for heads in (8, 2, 2)]


def _band(queries: int, keys: int) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries).triu(keys - queries - WINDOW + 1)


def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    """Call SDPA on tensors in our layout, `[B, S, N, D]`."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, enable_gqa=True)
    return output.transpose(1, 2)


def dense_sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return sdpa(query, key, value, _band(query.shape[1], key.shape[1]))


def blocked_sdpa(query: Tensor, key: Tensor, value: Tensor, *, block: int = 64) -> Tensor:
    """Attend blocks of queries, each to the keys in its reach."""
    mask, outputs = _band(block, block - 1 + WINDOW), []
    for start in range(0, query.shape[1], block):
        keys = slice(max(0, start - WINDOW + 1), start + block)
        queries = query[:, start : start + block]
        outputs.append(sdpa(queries, key[:, keys], value[:, keys], mask[:, keys.start - keys.stop :]))
    return torch.cat(outputs, dim=1)


def rows() -> Iterator[Row]:
    for dtype in (torch.float32, torch.bfloat16):
        yield from _prefill(dtype)
    yield from _bfloat16_prefill()
    yield from _function()
    yield from _long_prefill()
    yield from _decode()
    yield from _small_decode()


def _prefill(dtype: torch.dtype) -> Iterator[Row]:
    inputs, mask, has_target = prefill_inputs(8192, dtype), _band(8192, 8192), dtype == torch.float32
    query, key, value = inputs
    agree(LAYER(*inputs), dense_sdpa(*inputs))
    agree(LAYER(*inputs), blocked_sdpa(*inputs))
    ours, dense, blocked = best_times(
        lambda: LAYER(*inputs),
        lambda: sdpa(query, key, value, mask),
        lambda: blocked_sdpa(*inputs),
        rounds=3,
    )
    work, flops = (
        f"Prefill 8,192 tokens, window 512, 8 / 2 heads of 128, {str(dtype)[6:]}",
        4 * 8 * 128 * int(mask.sum()),
    )
    yield race(work, ours, "SDPA with a dense mask", dense, 8 if has_target else None, flops=flops)
    yield race(
        work, ours, "SDPA over blocks of 64 queries", blocked, 1.25 if has_target else None, flops=flops
    )


def _bfloat16_prefill() -> Iterator[Row]:
    whole = SlidingWindowAttention(8, 128, num_kv_heads=2)
    for layer, tokens, name, peer, target in (
        (whole, 4096, "causal SDPA", partial(sdpa, mask=None, causal=True), 1.8),
        (LAYER, 8192, "SDPA over blocks of 256 queries", partial(blocked_sdpa, block=256), 2.8),
    ):
        inputs, reach = prefill_inputs(tokens, torch.bfloat16), layer.window or tokens
        agree(layer(*inputs), peer(*inputs))
        ours, theirs = best_times(partial(layer, *inputs), partial(peer, *inputs), rounds=5)
        window = f"window {layer.window}" if layer.window else "no window"
        work = f"Prefill {tokens:,} tokens, {window}, 8 / 2 heads of 128, bfloat16"
        flops = 4 * 8 * 128 * (tokens * reach - reach * (reach - 1) // 2)
        yield race(work, ours, name, theirs, on_bfloat16_units(target), flops=flops)


def _function() -> Iterator[Row]:
    query, key, value = prefill_inputs(8192)

    def function() -> Tensor:
        return flash_attn_func(query, key, value, causal=True, window_size=(WINDOW - 1, 0))

    agree(function(), LAYER(query, key, value))
    ours, module = best_times(function, lambda: LAYER(query, key, value), rounds=10)
    work = "`flash_attn_func`, 8,192 tokens, window 512, 8 / 2 heads of 128, float32"
    yield race(work, ours, "`SlidingWindowAttention`", module, 0.95)


def _long_prefill() -> Iterator[Row]:
    long, short = prefill_inputs(131_072), prefill_inputs(13_107)
    agree(LAYER(*long)[:, -64:], blocked_sdpa(*(x[:, -1024:] for x in long))[:, -64:])
    extra = (peak_bytes(lambda: LAYER(*long)) - long[0].nbytes) / 2**20
    yield Row(
        "Prefill 131,072 tokens: memory beyond inputs and output",
        f"{extra:.0f} MiB",
        "64 MiB",
        max(extra, 0) / 64,
        1,
        at_most=True,
    )
    ours, theirs = best_times(lambda: LAYER(*long), lambda: LAYER(*short), rounds=3)
    yield race(
        "Prefill 131,072 tokens: time",
        ours,
        "ours at 13,107 tokens",
        theirs,
        11,
        flops=4 * 8 * 128 * WINDOW * 131_072,
        at_most=True,
    )


def _decode() -> Iterator[Row]:
    layer = SlidingWindowAttention(32, 128, 4096, num_kv_heads=8)
    query, key, value = (torch.randn(1, 1, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
    histories = torch.randn(8, 2, 1, 8, 4096, 128, dtype=torch.bfloat16)

    def filled(history: Tensor, tokens: int) -> KVCache:
        # Filled through a layer with one query head per KV head, which is quicker and stores the same.
        filler, cache = SlidingWindowAttention(8, 128, 4096), layer.new_cache()
        keys, values = history.transpose(2, 3)
        while cache.length < tokens:
            count = min(4096, tokens - cache.length)
            filler(keys[:, :count], keys[:, :count], values[:, :count], cache=cache)
        return cache

    def ours(caches: list[KVCache]) -> list[Tensor]:
        return [layer(query, key, value, cache=cache) for cache in caches]

    def peer() -> list[Tensor]:
        outputs = []
        for keys, values in histories:
            keys[:, :, 0], values[:, :, 0] = key[:, 0], value[:, 0]
            outputs.append(F.scaled_dot_product_attention(query.view(1, 8, 4, 128), keys, values))
        return outputs

    early, old = [filled(history, 4096).clone() for history in histories], filled(histories[0], 100_000)
    late = [old.clone() for _ in histories]
    agree(ours(early)[-1], peer()[-1].reshape(query.shape))
    first, theirs = (t / 8 for t in best_times(lambda: ours(early), peer, rounds=100))
    work = "Decode step with cache write, window 4,096, 32 / 8 heads of 128, bfloat16"
    yield race(work, first, "SDPA with each KV group as queries", theirs, 2, moved=old.nbytes)
    # In turns of their own, since whichever follows the peer is slowed by a tenth.
    first, later = (t / 8 for t in best_times(lambda: ours(early), lambda: ours(late), rounds=100))
    yield race(
        "The same step after 100,000 tokens",
        later,
        "ours just after the window filled",
        first,
        1.1,
        moved=old.nbytes,
        at_most=True,
    )


def _small_decode() -> Iterator[Row]:
    """Time a call so small that Python is much of it."""
    layer = SlidingWindowAttention(9, 64, WINDOW, num_kv_heads=3)
    cache, history = layer.new_cache(), [torch.randn(1, WINDOW, heads, 64) for heads in (9, 3, 3)]
    layer(*history, cache=cache)
    keys, values = (x.transpose(1, 2).contiguous() for x in history[1:])
    query, key, value = (torch.randn(1, 1, heads, 64) for heads in (9, 3, 3))

    def ours() -> Tensor:
        return layer(query, key, value, cache=cache)

    def peer() -> Tensor:
        keys[:, :, 0], values[:, :, 0] = key[:, 0], value[:, 0]
        return F.scaled_dot_product_attention(query.view(1, 3, 3, 64), keys, values)

    agree(ours(), peer().reshape(query.shape))
    times = best_times(ours, peer, rounds=100, repeats=50)
    work = "Decode step with cache write, window 512, 9 / 3 heads of 64, float32"
    yield race(work, times[0], "SDPA with each KV group as queries", times[1], 1.2)
    events: list[tuple[str, str]] = []
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_globals.get("__name__", ""))))
    ours()
    sys.setprofile(None)
    calls = sum(event == "call" and name.startswith("layers.") for event, name in events)
    yield Row("Its Python calls in `layers`", str(calls), "60", calls / 60, 1, at_most=True)
