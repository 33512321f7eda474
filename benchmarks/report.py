"""Lists the groups of rows, and runs those that the command line chooses."""

import argparse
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
    output,
    patched,
    perplexity,
    quantized,
    rotary,
    training,
)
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


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description="Time ropewalk against its peers, alternating in one process.", allow_abbrev=False
    )
    parser.add_argument(
        "--only", nargs="*", choices=GROUPS, default=list(GROUPS), help="groups of rows (default: all)"
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or npu")
    sets = [] if native.LOAD_ERROR else native.kernels.instruction_sets()
    parser.add_argument("--kernels", choices=sets, help="the CPU kernels (default: the widest)")
    output.add_save_flag(parser)
    parser.add_argument(
        "--resume", action="store_true", help="skip the groups saved on this machine with these versions"
    )
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="also draw the manual's plots there")
    arguments = parser.parse_args()
    try:
        device = available_device(arguments.device)
    except ValueError as error:
        parser.error(str(error))
    if arguments.kernels:
        native.kernels.use_instruction_set(arguments.kernels)
    if device.type != "cpu":  # it slows every call, which the one-token rows would show
        torch.set_default_device(device)
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    output.run({name: GROUPS[name] for name in arguments.only}, arguments.save, arguments.resume)
    if arguments.plots:
        from benchmarks import plots

        arguments.plots.mkdir(parents=True, exist_ok=True)
        plots.draw_prefill(arguments.plots / "prefill.png")
        plots.draw_mixers(arguments.plots / "mixers.png")
        plots.draw_perplexity(arguments.plots / "perplexity.png")
