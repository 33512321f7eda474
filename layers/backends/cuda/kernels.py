"""Our Triton launches share these helpers. Triton is imported on first use."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import constant_in_graphs, raw_memory_refusal

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def source(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


@functools.cache
def _is_interpreted() -> bool | None:
    """Tell whether Triton runs its kernels on the CPU, or return None if it is not installed."""
    try:
        import triton
    except ImportError:
        return None
    return triton.knobs.runtime.interpret


@constant_in_graphs
def _device_refusal(device: torch.device) -> str | None:
    if _is_interpreted() is None:
        return "Triton is not installed"
    runs = device.type == "cuda" or (device.type == "cpu" and _is_interpreted())
    return None if runs else "the tensors are not on a CUDA device"


def refusal(tensor: Tensor) -> str | None:
    if reason := _device_refusal(tensor.device) or raw_memory_refusal():
        return reason
    return None if tensor.dtype in _DTYPES else f"it takes float32, bfloat16 and float16, not {tensor.dtype}"


def power_of_two(count: int) -> int:
    """Round up to the size of a block. Zero stays zero."""
    return 1 << (count - 1).bit_length() if count else 0
