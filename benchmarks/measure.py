"""Measures interleaved times, peak memory, and the limits of the machine."""

import ctypes
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from layers.linear import Linear

Work = Callable[[], object]


@dataclass
class Row:
    """Holds one comparison. `ratio` is in our favour above 1, unless `at_most` makes the target a ceiling.

    `peer` has the form "name: figure". A figure alone is a bound of our own, which the manual leaves out.
    """

    work: str
    ours: str
    peer: str
    ratio: float
    target: float | None
    at_most: bool = False
    flops_per_second: float | None = None
    bytes_per_second: float | None = None

    @property
    def met(self) -> bool:
        return self.target is None or (
            self.ratio <= self.target if self.at_most else self.ratio >= self.target
        )


def seconds_of(work: Work, repeats: int = 1) -> float:
    on_device = torch.get_default_device().type != "cpu"
    if on_device:
        torch.accelerator.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    if on_device:
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / repeats


def best_times(*works: Work, rounds: int = 7, repeats: int = 1) -> list[float]:
    """Return each work's best time. They alternate, so that a noisy spell hits all of them."""
    return best_of(*(partial(seconds_of, work, repeats) for work in works), rounds=rounds)


def best_of(*timers: Callable[[], float], rounds: int) -> list[float]:
    best = [math.inf] * len(timers)
    for _ in range(rounds):
        best = [min(so_far, timer()) for so_far, timer in zip(best, timers, strict=True)]
    return best


def duration(seconds: float) -> str:
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * s >= 1 or u == "µs"
    )
    return f"{seconds * scale:.3g} {unit}"


def race(
    work: str,
    ours: float,
    peer: str,
    theirs: float,
    target: float | None,
    *,
    flops: float = 0,
    moved: float = 0,
    at_most: bool = False,
) -> Row:
    """Build the row for two times. `flops` and `moved` are the least arithmetic and bytes needed."""
    rates = flops / ours or None, moved / ours or None
    ratio = ours / theirs if at_most else theirs / ours
    return Row(work, duration(ours), f"{peer}: {duration(theirs)}", ratio, target, at_most, *rates)


def agree(ours: Tensor, theirs: Tensor) -> None:
    """Stop the benchmark unless two results are equal but for rounding."""
    tolerance = max(1e-4, 4 * torch.finfo(ours.dtype).eps) * theirs.abs().max().item()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def _resident(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def peak_bytes(work: Work) -> float:
    """Measure how far memory rises during `work`: allocated on a device, resident on Linux, else NaN."""
    if torch.get_default_device().type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        work()
        return torch.accelerator.max_memory_allocated() - before
    if sys.platform != "linux":
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before


def machine_limits() -> tuple[float, float]:
    """Measure the best float32 FLOP/s and bytes read per second that any kernel at hand reaches."""
    square, large = Linear(2048, 2048), Linear(2048, 2**17)
    x, products = torch.randn(2048, 2048), 2 * 2048**3
    compute = min(best_times(lambda: x @ square.weight, lambda: square(x)))
    memory = min(best_times(large.weight.sum, lambda: large(x[:1])))
    return products / compute, large.weight.nbytes / memory
