"""Under FSDP2 every rank helps to gather each weight, and only the first one writes."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(weight: object) -> bool:
    # No DTensor exists before its module is imported, which takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(weight, module.DTensor)


def gathered(weight: Any) -> Tensor:
    weight = weight.detach()
    if not is_sharded(weight):
        return weight
    return weight.to(weight.device_mesh.device_type).full_tensor()  # FSDP may have offloaded it


def run_on_first(write: Callable[[], None], files: Iterator[object], weights: Iterable[Any]) -> None:
    """Call `write`, which consumes `files`, on one rank. All ranks return once it is done, or all raise."""
    mesh = next((weight.device_mesh for weight in weights if is_sharded(weight)), None)
    if mesh is None:
        write()
        return
    failure = None
    if not any(mesh.get_coordinate()):
        try:
            write()
        except Exception as error:
            failure = error
    deque(files, maxlen=0)  # the other ranks wait in each gather, also after a failure
    failed = torch.tensor(int(failure is not None), device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(failed, group=group)
    if failed:
        raise failure or OSError("the first rank could not save the model; its error gives the cause")
