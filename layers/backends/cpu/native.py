"""The compiled extension, and the conditions that all of its kernels share."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES, constant_in_graphs, current_recording, raw_memory_refusal

try:
    import layers.backends.cpu._kernels as kernels
except ImportError as error:
    LOAD_ERROR: str | None = str(error)
else:
    LOAD_ERROR = None

__all__ = ["DTYPES", "LOAD_ERROR", "address", "adjacent_channels", "kernels", "refusal", "run", "strided"]

DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        f"ropewalk's native CPU kernels did not load ({LOAD_ERROR}), so the slower PyTorch reference is "
        "running. Reinstall with a C++17 compiler to get them.",
        stacklevel=1,
    )


@constant_in_graphs
def _missing() -> str:
    _warn_once()
    return "the extension is not built"


def refusal(tensors: Iterable[Tensor | None], *, differentiable: bool = False) -> str | None:
    """Why no native kernel can take these floating-point tensors."""
    if LOAD_ERROR is not None:
        return _missing()
    recording = not differentiable and torch.is_grad_enabled()
    eager = not torch.compiler.is_compiling()  # a custom operator is handed resolved tensors
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
            return f"it takes plain CPU tensors, not a {type(tensor).__name__} on {tensor.device}"
        if tensor.dtype not in DTYPES:
            return f"it takes float32, bfloat16 and float16, not {tensor.dtype}"
        if recording and tensor.requires_grad:
            return "it has no backward"
        if eager and tensor.is_neg():
            return "it reads memory, which holds the opposite of a lazily negated tensor"
    return raw_memory_refusal()


def run(launch: Any) -> None:
    """Runs what one of the `kernels` made of its arguments. Hold on to their tensors until it returns."""
    if (recording := current_recording()) is not None:
        recording.add_launch(launch)
    kernels.run(launch)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def strided(tensor: Tensor | None) -> tuple[int, tuple[int, ...]] | None:
    """A `[batch, token, head, channel]` tensor with adjacent channels, as the kernels take it."""
    return None if tensor is None else (tensor.data_ptr(), tensor.stride())


def adjacent_channels(tensor: Tensor) -> Tensor:
    """The tensor, copied if its last axis is strided."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()
