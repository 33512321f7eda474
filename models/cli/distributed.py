"""Joins the other processes when the command runs under `torchrun`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from models.cli import pipes
from models.loading.placement import available_device

Value = TypeVar("Value")


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def from_first(value: Value) -> Value:
    """Return the first rank's `value`, on every rank."""
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, src=0)
    return box[0]


@contextlib.contextmanager
def joined(device: str) -> Iterator[DeviceMesh | None]:
    """Yield a mesh over all ranks, on the device's collective library. Only rank 0 has a stdout."""
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks == 1:
        yield None
        return
    device_type = available_device(device).type
    if device_type != device:
        raise ValueError(f"each rank takes its own device, so give --device {device_type}, not {device}")
    if device_type != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", "0")))
    with pipes.stdout_on_stderr():  # where gloo in torch 2.10 announces each connection
        dist.init_process_group(dist.get_default_backend_for_device(device_type))
        mesh = init_device_mesh(device_type, (ranks,))
    try:
        with (
            Path(os.devnull).open("w", encoding="utf-8") as nowhere,
            contextlib.redirect_stdout(sys.stdout if is_first() else nowhere),
        ):
            yield mesh
    finally:
        dist.destroy_process_group()
