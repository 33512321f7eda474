"""Runs the chosen groups of rows, and prints them as a Markdown table."""

import argparse
import platform
import re
from importlib import metadata
from pathlib import Path

import torch
from transformers.utils import logging

from benchmarks import (
    accelerator,
    attention,
    batching,
    blocks,
    deepseek,
    delta,
    drafting,
    families,
    fidelity,
    generation,
    growth,
    patched,
    perplexity,
    quantized,
    rotary,
    training,
)
from benchmarks.measure import Row, machine_limits
from layers.backends.cpu import native
from models.loading.placement import available_device

GROUPS = {
    "rotary": rotary.rows,
    "attention": attention.rows,
    "deepseek": deepseek.rows,
    "families": families.rows,
    "patch": patched.rows,
    "generation": generation.rows,
    "batching": batching.rows,
    "growth": growth.rows,
    "quantized": quantized.rows,
    "fidelity": fidelity.rows,
    "drafting": drafting.rows,
    "accelerator": accelerator.rows,
    "training": training.rows,
    "blocks": blocks.rows,
    "delta": delta.rows,
    "perplexity": perplexity.rows,
}


def _hardware(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    kernels = "no native kernels" if native.LOAD_ERROR else f"{native.kernels.instruction_set()} kernels"
    return f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads, {kernels}"


def _versions() -> str:
    installed = {
        distribution.name.replace("_", "-"): distribution.version for distribution in metadata.distributions()
    }
    names = [name for name in ("torch", "transformers", "llama-cpp-python") if name in installed]
    return ", ".join(
        [f"Python {platform.python_version()}", *(f"{name} {installed[name]}" for name in names)]
    )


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


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description="Time ropewalk against its peers, alternating in one process.", allow_abbrev=False
    )
    parser.add_argument(
        "--only", nargs="*", choices=GROUPS, default=list(GROUPS), help="groups of rows (default: all)"
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or npu")
    parser.add_argument(
        "--kernels", choices=("avx512", "avx2", "portable"), help="the CPU kernels (default: the widest)"
    )
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="also draw the manual's plots there")
    arguments = parser.parse_args()
    try:
        device = available_device(arguments.device)
    except ValueError as error:
        parser.error(str(error))
    if arguments.kernels and (native.LOAD_ERROR or not native.kernels.use_instruction_set(arguments.kernels)):
        parser.error(f"--kernels {arguments.kernels}: they are not built, or this processor cannot run them")
    if device.type != "cpu":  # it slows every call, which the one-token rows would show
        torch.set_default_device(device)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)

    limits = machine_limits()
    print(f"{_hardware(device)}. {_versions()}.")
    print(
        f"Measured limits: {limits[0] / 1e9:.0f} GFLOP/s in float32, {limits[1] / 1e9:.0f} GB/s of reads.\n"
    )
    print(
        "| Work | Ours | Peer | Ratio | Target | Share of the limit |\n| --- | --- | --- | --- | --- | --- |"
    )
    for name in arguments.only:
        for row in GROUPS[name]():
            print(_line(row, *limits), flush=True)
    if arguments.plots:
        from benchmarks import plots

        arguments.plots.mkdir(parents=True, exist_ok=True)
        plots.draw_prefill(arguments.plots / "prefill.png")
        plots.draw_mixers(arguments.plots / "mixers.png")
        plots.draw_perplexity(arguments.plots / "perplexity.png")
