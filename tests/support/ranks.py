"""Runs a test's function in several processes."""

import gc
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def on_ranks(work, ranks, tmp_path, *arguments):
    """Each rank is a fork of one server process, which spares it the seconds that the imports take."""
    torch.multiprocessing.set_forkserver_preload([__name__])
    torch.multiprocessing.start_processes(
        join_and_run, (ranks, tmp_path / "store", work, arguments), ranks, start_method="forkserver"
    )


def join_and_run(rank, ranks, store, work, arguments):
    gc.freeze()  # a collection would touch, and so copy, all that the server imported
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    work(init_device_mesh("cpu", (ranks,)), *arguments)
    dist.destroy_process_group()


def stored_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())
