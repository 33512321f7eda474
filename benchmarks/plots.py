"""Draws the manual's plots. It needs the `benchmark` extra."""

from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import attention, perplexity
from benchmarks.measure import best_times, peak_bytes

_COLOURS = ("#1b6ca8", "#c8553d", "#6b6b6b")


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
    for (name, attend, last_power), colour in zip(contenders, _COLOURS, strict=True):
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


def draw_perplexity(path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    curves = {
        "window 512, first 4 tokens kept": perplexity.curve(25, window=512, keep_first=4),
        "window 512 alone": perplexity.curve(25, window=512),
        "full attention (trained on 8,192 tokens)": perplexity.curve(8),
    }
    for (name, values), colour in zip(curves.items(), _COLOURS, strict=True):
        ends = [perplexity.SPAN * (i + 1) for i in range(len(values))]
        axes.semilogy(ends, values, "o-", color=colour, label=name, markersize=4)
    _finish(axes, "tokens read", "perplexity of the last 2,048 tokens")
    axes.legend(frameon=False)
    figure.suptitle("SmolLM2-135M-Instruct over Python's reference text")
    figure.savefig(path, dpi=110)
