"""Rows of unequal length, callers' pages, and the Python that a layer adds to a decode step."""

import contextlib
import sys
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import models
from benchmarks.measure import Row, agree, best_of, best_times, race, seconds_of
from benchmarks.perplexity import reference_tokens
from layers import KVCache, PagedKV, SlidingWindowAttention
from layers.cache.lengths import ActiveRows
from models.cli.arguments import DEFAULT_MODEL
from models.decoder import CausalLM

PROMPT_LENGTHS = (600, 20, 30, 25, 40, 20, 35, 30)
LAYERS = 30  # the default model's, each with pages of its own, so that none stays in the processor's cache


def rows() -> Iterator[Row]:
    yield _unequal_prompts()
    for size in (128, 16):
        yield _paged("decode 8 rows of 512 to 1,408 tokens", [(512 + 128 * i, 1) for i in range(8)], size)
        yield _paged("6 decodes and 2 prefills", [(900, 1)] * 6 + [(0, 128), (256, 128)], size)
    if torch.get_default_device().type == "cpu":
        yield from map(_python_calls, _FAMILIES)


def _unequal_prompts() -> Row:
    model, text = models.load(DEFAULT_MODEL, device=torch.get_default_device()), reference_tokens(800)
    prompts = [text[end - n : end] for n, end in zip(PROMPT_LENGTHS, accumulate(PROMPT_LENGTHS), strict=True)]
    generate = partial(models.generate, model, max_new_tokens=16, stop_token_ids=())

    def one_by_one() -> list[list[int]]:
        return [generate([prompt])[0] for prompt in prompts]

    if model.device.type == "cpu" and generate(prompts) != one_by_one():
        raise AssertionError("a row differs from its solo run")
    ours, theirs = best_times(lambda: generate(prompts), one_by_one, rounds=3)
    return race(
        "Default model: 8 prompts of 20 to 600 tokens together, 16 new each", ours, "one by one", theirs, 1.7
    )


def _paged(work: str, rows: list[tuple[int, int]], page_size: int) -> Row:
    """`rows` are `(cached, new)` tokens. The caller's pages are shuffled, and in vLLM's layout for a CPU."""
    layer, (cached, new) = SlidingWindowAttention(9, 64, num_kv_heads=3), zip(*rows, strict=True)
    width = -(-max(map(sum, rows)) // page_size)
    table = torch.randperm(len(rows) * width).view(len(rows), width).int()
    pools = torch.zeros(LAYERS, table.numel(), 3, page_size, 128).transpose(2, 3)

    def packed(counts: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(sum(counts), heads, 64) for heads in (9, 3, 3)]

    def in_pages(pool: Tensor, tensors: list[Tensor], lengths: Tensor, cu_seqlens: Tensor) -> Tensor:
        return layer(
            *tensors, cache=PagedKV(pool[..., :64], pool[..., 64:], table, lengths), cu_seqlens=cu_seqlens
        )

    def in_our_cache(cache: KVCache, tensors: list[Tensor], counts: tuple[int, ...], commit: bool) -> Tensor:
        active = [row for row, count in enumerate(counts) if count]
        tensors = [x.unflatten(0, (len(counts) if len(set(counts)) == 1 else 1, -1)) for x in tensors]
        step = cache.step_rows(tensors[0], ActiveRows(active, [counts[row] for row in active], len(rows)))
        with step if commit else contextlib.nullcontext():
            output = layer(*tensors, cache=step)
        return output.flatten(0, 1)

    history, step, cache = packed(cached), packed(new), layer.new_cache()
    for row, counts in enumerate(rows):
        cache.manager.expect(row, sum(counts))
    in_pages(pools[0], history, torch.tensor(cached), torch.tensor([0, *accumulate(cached)]))
    lengths, cu_seqlens = torch.tensor(cached) + torch.tensor(new), torch.tensor([0, *accumulate(new)])
    pools[1:] = pools[0]
    in_our_cache(cache, history, cached, True)
    caches = [cache.clone() for _ in range(LAYERS)]
    agree(in_pages(pools[-1], step, lengths, cu_seqlens), in_our_cache(caches[-1], step, new, False))
    ours, theirs = best_of(
        partial(seconds_of, lambda: [in_pages(pool, step, lengths, cu_seqlens) for pool in pools]),
        partial(seconds_of, lambda: [in_our_cache(cache, step, new, False) for cache in caches]),
        rounds=15,
    )
    return race(
        f"`PagedKV` in pages of {page_size}: {work}", ours / LAYERS, "our own cache", theirs / LAYERS, 0.9
    )


_SMALL: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "vocab_size": 64,
    "moe_intermediate_size": 32,
}
_FAMILIES: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2},
    "expert": {"model_type": "qwen3_moe", "num_attention_heads": 4, "num_key_value_heads": 2,
               "num_experts": 16},
    "latent": {"model_type": "deepseek_v3", "num_attention_heads": 2, "num_key_value_heads": 2,
               "n_routed_experts": 16, "first_k_dense_replace": 0},
}  # fmt: skip


def calls_in_a_step(model: CausalLM) -> int:
    """Count the Python and C calls in a replayed decode step over two rows of unequal length."""
    events: list[str] = []
    steps = models.stream(model, [[5, 9], [7, 3, 8, 2]], max_new_tokens=9, stop_token_ids=())
    for _ in range(12):
        next(steps)
    sys.setprofile(lambda frame, event, argument: events.append(event))
    next(steps)
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def _python_calls(kind: str) -> Row:
    def calls(layers: int) -> int:
        model = models.from_config({**_FAMILIES[kind], **_SMALL, "num_hidden_layers": layers})
        return calls_in_a_step(model.eval().requires_grad_(False))

    each = (calls(6) - calls(2)) / 4
    work = f"Python calls per extra {kind} layer in a decode step, rows of unequal length"
    return Row(work, f"{each:g}", "15", each / 15, 1, at_most=True)
