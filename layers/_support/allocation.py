"""This module allocates large results, which on a CPU take longer to fault in than to compute."""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

# From here on glibc gives memory back to the system when it is freed, so each result is faulted in anew.
_LARGE_BYTES = 32 * 2**20
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only


def new_result(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return `like.new_empty(shape)`. If it is large, advise Linux to use huge pages, as NumPy does."""
    # PyTorch parses separate sizes faster than a tuple, and no keyword faster than None.
    result = like.new_empty(*shape) if shape and dtype is None else like.new_empty(shape, dtype=dtype)
    if type(result) is Tensor and result.is_cpu and result.nbytes >= _LARGE_BYTES and _HUGE_PAGES is not None:
        skipped = -result.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(result.data_ptr() + skipped), ctypes.c_size_t(result.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, _HUGE_PAGES)  # only advice, so a refusal does not matter
    return result
