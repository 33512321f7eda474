"""Our Triton launches share these helpers. Triton is imported on first use."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import constant_in_graphs, raw_memory_refusal
from layers.backends.cuda import devices

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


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
    return None if tensor.dtype in DTYPES else f"it takes float32, bfloat16 and float16, not {tensor.dtype}"


def product_refusal(tensor: Tensor) -> str | None:
    """Add to `refusal` what a kernel with a matrix product needs."""
    if (devices.capability(tensor.device) or (0, 0)) < (8, 0):
        return "it needs a CUDA device of compute capability 8.0 or above"
    return refusal(tensor)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: object, **options: object) -> None:
    with torch.cuda.device(first.get_device()):  # Triton launches on the current one; -1 is a no-op
        kernel[grid](first, *others, **options)


def power_of_two(count: int) -> int:
    """Round up to the size of a block. Zero stays zero."""
    return 1 << (count - 1).bit_length() if count else 0
