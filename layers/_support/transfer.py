"""This module sends small tensors to a device. A plain copy first waits for all the work queued there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_WITH_PINNED_MEMORY = ("cuda", "npu")


def _can_queue(device: torch.device) -> bool:
    if device.type not in _WITH_PINNED_MEMORY or torch.compiler.is_compiling():
        return False
    # A captured copy would read the pinned memory again at each replay, long after it was freed.
    return not torch.get_device_module(device).is_current_stream_capturing()


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor.to(device)`. From the host, the copy joins the device's queue and nothing waits."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and _can_queue(device):
        # Our own copy, since the caller may change a tensor that is pinned already before it is sent.
        pinned = torch.empty_like(tensor, device="cpu", pin_memory=True)
        return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def integers_on(device: torch.device, values: Sequence[Any], dtype: torch.dtype = torch.long) -> Tensor:
    """Make a tensor of `values`, which may be nested, and upload it."""
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    return tensor if device.type == "cpu" else uploaded(tensor, device)
