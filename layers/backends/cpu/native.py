"""This module loads the compiled extension, and holds the conditions that all of its kernels share.

A kernel takes tensors, and raises a ValueError for one without the dtype, layout or size that it declares.
"""

import functools
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import (
    PLAIN_TYPES,
    constant_in_graphs,
    current_recording,
    raw_memory_refusal,
    storage_refusal,
)
from layers.backends.ops import Keys
from layers.backends.vendor.block_tables import OwnPaging

try:
    import layers.backends.cpu._kernels as kernels
except ImportError as error:
    LOAD_ERROR: str | None = str(error)
    kernels = None  # type: ignore[assignment]
else:
    LOAD_ERROR = None

__all__ = ["FLOATS", "LOAD_ERROR", "kernels", "refusal", "run"]

FLOATS = frozenset((torch.float32, torch.bfloat16, torch.float16))


@functools.cache
def _warn_once() -> None:
    compiler = {
        "win32": "Clang 19 or later on the PATH (MSVC cannot build them)",
        "darwin": "Apple's Clang (xcode-select --install)",
    }.get(sys.platform, "GCC or Clang")
    warnings.warn(
        f"ropewalk's native CPU kernels did not load ({LOAD_ERROR}), so the slower PyTorch reference is "
        f"running. To get them, reinstall with {compiler}.",
        stacklevel=1,
    )


@constant_in_graphs
def _missing() -> str:
    _warn_once()
    return "the extension is not built"


def refusal(
    tensors: Iterable[Tensor | None], keys: Keys | None = None, *, differentiable: bool = False
) -> str | None:
    """Say why no native kernel can take these floating-point tensors, or the mask and paging of `keys`."""
    if LOAD_ERROR is not None:
        return _missing()
    with_gradients = not differentiable and torch.is_grad_enabled()
    eager = not torch.compiler.is_compiling()  # a custom operator is handed resolved tensors
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
            return f"it takes plain CPU tensors, not a {type(tensor).__name__} on {tensor.device}"
        if tensor.dtype not in FLOATS:
            return f"it takes float32, bfloat16 and float16, not {tensor.dtype}"
        if with_gradients and tensor.requires_grad:
            return "it has no backward"
        if eager and tensor.is_neg():
            return "it reads memory, which holds the opposite of a lazily negated tensor"
    if (reason := raw_memory_refusal()) or keys is None:
        return reason
    mask, paging = keys.mask, keys.paging
    if paging is None or isinstance(paging, OwnPaging):
        return None if mask is None else storage_refusal(mask)
    return storage_refusal(mask, paging.table, paging.lengths, paging.cu_seqlens)


def run(launch: Any) -> None:
    """Run a launch that one of the `kernels` returned. The caller must keep its tensors alive until then."""
    if (recording := current_recording()) is not None:
        recording.add_launch(launch)
    kernels.run(launch)
