"""Copies a model's weights out of the files that they are mapped from, if memory has room for them."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor, nn

from layers.quantization.tensor import QuantizedTensor

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of cgroups: its line in /proc/self/cgroup, its folder, the files of the limit and the
# usage, and the prefix of the page cache's counters in memory.stat.
_CGROUP_VERSIONS = (
    (r"0::", "", "memory.max", "memory.current", ""),
    (r"\d+:memory:", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def unmap_if_room(model: nn.Module, mapped: Iterable[Tensor], ranks: int) -> None:
    """Copy the weights that are views of `mapped`, if they fit in half of the free memory.

    A mapped weight changes when its file is overwritten, and ends the process when the file is truncated.
    The `ranks` load at the same time and see the same free memory, so each counts on its share of it.
    """
    storages = {tensor.untyped_storage().data_ptr() for tensor in mapped}

    def views_in(weight: Tensor) -> dict[str, Tensor]:
        parts = weight.parts() if isinstance(weight, QuantizedTensor) else {"whole": weight}
        return {name: x for name, x in parts.items() if x.untyped_storage().data_ptr() in storages}

    weights = model.state_dict(keep_vars=True)
    views = {weight: own for weight in weights.values() if weight.is_cpu and (own := views_in(weight))}
    if sum(x.nbytes for own in views.values() for x in own.values()) > free_bytes() // (2 * ranks):
        return
    copies = {weight: _copy(weight, own) for weight, own in views.items()}  # so tied weights stay one
    for name, weight in weights.items():
        if weight in copies:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, copies[weight])


def _copy(weight: Tensor, views: dict[str, Tensor]) -> Tensor:
    parts = {name: view.detach().clone() for name, view in views.items()}
    copy = weight.replaced(**parts) if isinstance(weight, QuantizedTensor) else parts["whole"]
    return nn.Parameter(copy, requires_grad=False) if isinstance(weight, nn.Parameter) else copy


def free_bytes() -> int:
    """Count the bytes that this process may still take. The system gives cached files up, so they count."""
    with contextlib.suppress(OSError, KeyError):
        return min([1024 * _counters(_PROC / "meminfo")["MemAvailable"], *_room_in_cgroups()])
    if sys.platform == "win32":  # where a mapped file cannot be deleted, so a save would leave it behind
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])  # ullAvailPhys
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2  # macOS tells only the total


def _room_in_cgroups() -> Iterator[int]:
    """Yield the room below each limit on this process. In a container, meminfo describes the host."""
    for line, folder, limit, usage, prefix in _CGROUP_VERSIONS:
        groups: list[Path] = []
        with contextlib.suppress(OSError):
            if own := re.search(rf"^{line}/(.*)$", (_PROC / "self/cgroup").read_text(), re.MULTILINE):
                groups = [_CGROUPS / folder / group for group in (own[1], *Path(own[1]).parents)]
        for group in groups:
            with contextlib.suppress(OSError, ValueError, KeyError):  # a group without a limit says "max"
                counters = _counters(group / "memory.stat")
                cached = counters[f"{prefix}active_file"] + counters[f"{prefix}inactive_file"]
                yield int((group / limit).read_text()) - int((group / usage).read_text()) + cached


def _counters(path: Path) -> dict[str, int]:
    return {
        name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", path.read_text(), re.MULTILINE)
    }
