"""Draws the manual's plots. It needs the `benchmark` extra."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks import attention, perplexity
from benchmarks.measure import best_times, peak_bytes
from layers import (
    CompressedAttention,
    GatedDeltaNet,
    GroupedQueryAttention,
    LatentAttention,
    SparseLatentAttention,
)

_COLOURS = ("#1b6ca8", "#c8553d", "#6b6b6b", "#3f8f5b", "#8a5fb0")


def _finish(axes: Any, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def draw_prefill(path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    contenders: list[tuple[str, Any, int]] = [
        ("SlidingWindowAttention", attention.LAYER, 17),
        ("SDPA, dense mask", attention.dense_sdpa, 14),
        ("SDPA, blocks of 64 queries", attention.blocked_sdpa, 17),
    ]
    for (name, attend, last_power), colour in zip(contenders, _COLOURS, strict=False):
        lengths, times, peaks = [2**power for power in range(10, last_power + 1)], [], []
        for length in lengths:
            work = partial(attend, *attention.prefill_inputs(length))
            times.append(1e3 * best_times(work, rounds=3)[0])
            peaks.append(peak_bytes(work) / 2**20)
        time_axes.loglog(lengths, times, "o-", color=colour, label=name, markersize=4)
        memory_axes.loglog(lengths, peaks, "o-", color=colour, markersize=4)
    _finish(time_axes, "tokens", "time (ms)")
    _finish(memory_axes, "tokens", "memory beyond the inputs (MiB)")
    time_axes.legend(frameon=False)
    figure.suptitle("Prefill with a window of 512, 8 / 2 heads of 128, float32")
    figure.savefig(path, dpi=110)


def draw_mixers(path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    panels = figure.subplots(1, 3)
    mixers = {
        "GroupedQueryAttention, 2 KV heads": GroupedQueryAttention(512, 8, num_kv_heads=2),
        "LatentAttention, rank 128": LatentAttention(512, 8, kv_lora_rank=128),
        "SparseLatentAttention, top 256": SparseLatentAttention(512, 8, kv_lora_rank=128, top_k=256),
        "CompressedAttention, rate 4, top 128": CompressedAttention(
            512, 8, window=128, compress_rate=4, top_k=128
        ),
        "GatedDeltaNet": GatedDeltaNet(512, 8),
    }
    lengths = [2**power for power in range(9, 16)]
    for (name, block), colour in zip(mixers.items(), _COLOURS, strict=True):
        figures = zip(*(_mixer_figures(block, length) for length in lengths), strict=True)
        for axes, values in zip(panels, figures, strict=True):
            axes.loglog(lengths, values, "o-", color=colour, label=name, markersize=4)
    for axes, label in zip(panels, ("prefill (ms)", "next token (ms)", "cache (MiB)"), strict=True):
        _finish(axes, "tokens", label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("One mixer with a hidden size of 512 and 8 heads, in float32 on two CPU cores")
    figure.savefig(path, dpi=100)


def _mixer_figures(block: Any, length: int) -> tuple[float, float, float]:
    """Return the milliseconds of a prefill and of a decode step after it, and the cache's MiB."""
    prompt, cache = torch.randn(1, length, 512), block.new_cache(max_length=length + 32)
    prefill = best_times(partial(block, prompt, cache=cache), rounds=1)[0]
    if prefill < 1:  # a short run is noisy
        prefill = min(prefill, best_times(lambda: block(prompt, cache=block.new_cache()), rounds=3)[0])
    decode = best_times(partial(block, prompt[:, :1], cache=cache), rounds=32)[0]
    return 1e3 * prefill, 1e3 * decode, cache.nbytes / 2**20


def draw_perplexity(path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    curves = {
        "window 512, first 4 tokens kept": perplexity.curve(25, window=512, keep_first=4),
        "window 512 alone": perplexity.curve(25, window=512),
        "full attention (trained on 8,192 tokens)": perplexity.curve(8),
    }
    for (name, values), colour in zip(curves.items(), _COLOURS, strict=False):
        ends = [perplexity.SPAN * (i + 1) for i in range(len(values))]
        axes.semilogy(ends, values, "o-", color=colour, label=name, markersize=4)
    _finish(axes, "tokens read", "perplexity of the last 2,048 tokens")
    axes.legend(frameon=False)
    figure.suptitle("SmolLM2-135M-Instruct over Python's reference text")
    figure.savefig(path, dpi=110)
