"""These functions tell what a CUDA device can do, and keep tables of addresses on it."""

import functools

import torch
from torch import Tensor

from layers._support.torch_state import constant_in_graphs


@constant_in_graphs
def capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@constant_in_graphs
def has_flash(device: torch.device) -> bool:
    return (capability(device) or (0, 0)) >= (8, 0) and torch.backends.cuda.is_flash_attention_available()


@functools.lru_cache(maxsize=256)  # more than any model has layers
def addresses(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Upload a layer's addresses as int64, once for all steps. Do not write to the result."""
    # This copy waits, unlike `integers_on`, since a later step may read it on another stream.
    return torch.tensor(numbers, dtype=torch.int64, device=device)
