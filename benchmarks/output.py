"""Prints groups of rows as a Markdown table with their targets, and saves their figures for the manual."""

import argparse
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path

import torch

import layers
from benchmarks import page, results
from benchmarks.measure import Row, machine_limits
from benchmarks.targets import instruction_set

_PACKAGES = ("torch", "torch-npu", "transformers", "llama-cpp-python", "vllm")


def add_save_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save", action="store_true", help="keep each finished group in benchmarks/results and in the manual"
    )


def run(groups: Mapping[str, Callable[[], Iterable[Row]]], save: bool, resume: bool = False) -> None:
    """Measure on the default device. A saved group replaces the earlier one, unless it has no rows.

    `resume` skips the groups that were saved on this hardware with these versions. A group that raises is not
    saved, and the run fails once the others have finished.
    """
    (stem, hardware), versions, limits = _hardware(), _versions(), machine_limits()
    saved, failed = results.measured_on(stem, hardware), []
    print(f"{hardware}. {versions}.")
    print(
        f"Measured limits: {limits[0] / 1e9:.0f} GFLOP/s in float32, {limits[1] / 1e9:.0f} GB/s of reads.\n"
    )
    print(
        "| Work | Ours | Peer | Ratio | Target | Share of the limit |\n| --- | --- | --- | --- | --- | --- |"
    )
    for name, rows in groups.items():
        if resume and name in saved and saved[name]["versions"] == versions:
            print(f"{name} is saved already", file=sys.stderr)
            continue
        torch.manual_seed(0)  # so that a group has the same inputs whichever ran before it
        start, figures = time.perf_counter(), []
        try:
            for row in rows():
                print(_line(row, *limits), flush=True)
                figures.append(_figures(row))
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        if save and figures:
            results.save(stem, name, {"hardware": hardware, "versions": versions, "rows": figures})
            page.rewrite()
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"these groups failed: {', '.join(failed)}")


def _hardware() -> tuple[str, str]:
    """Return the stem of this machine's file of results, and a description."""
    device = torch.get_default_device()
    if device.type != "cpu":
        return device.type, torch.get_device_module(device).get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    # In a virtual machine, only the numbers tell one generation of processors from the next.
    pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
    model = re.search(pattern, cpuinfo.read_text() if cpuinfo.exists() else "")
    name = f"{model[3]} (family {model[1]}, model {model[2]})" if model else platform.machine()
    kernels = instruction_set()
    processor = f"{name}, {torch.get_num_threads()} threads"
    capability = torch.backends.cpu.get_cpu_capability()
    return kernels.partition("_")[0], f"{processor}, `{kernels}` kernels, PyTorch's for {capability}"


def _versions() -> str:
    installed = {
        distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()
    }
    packages = (f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return ", ".join([f"ropewalk {layers.__version__}", f"Python {platform.python_version()}", *packages])


def _line(row: Row, flops_limit: float, bytes_limit: float) -> str:
    target = (
        ""
        if row.target is None
        else f"{'≤' if row.at_most else '≥'} {row.target:g}{'' if row.met else ', **missed**'}"
    )
    share = ""
    if row.flops_per_second:
        share = f"{row.flops_per_second / flops_limit:.0%} of compute"
    elif row.bytes_per_second:
        share = f"{row.bytes_per_second / bytes_limit:.0%} of bandwidth"
    return f"| {row.work} | {row.ours} | {row.peer} | {row.ratio:.2f} | {target} | {share} |"


def _figures(row: Row) -> results.Figures:
    peer, _, theirs = row.peer.rpartition(": ")
    return {
        "work": row.work, "peer": peer, "ours": row.ours, "theirs": theirs, "ratio": round(row.ratio, 3),
        "lower_is_better": row.at_most,
    }  # fmt: skip
