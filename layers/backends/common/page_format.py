"""Each backend wants its own page size and memory order for our caches."""

from typing import NamedTuple

import torch


class PageFormat(NamedTuple):
    size: int  # tokens
    order: tuple[int, int, int]  # in memory, outermost first, of the axes page (0), slot (1) and head (2)


CUDA_PAGE_SIZE = 256  # FlashAttention takes multiples of this
# Each head's tokens are adjacent from page to page, so that a decode step reads contiguous memory.
_HEAD_MAJOR = PageFormat(16, (2, 0, 1))
_FORMATS = {
    "cuda": PageFormat(CUDA_PAGE_SIZE, (0, 1, 2)),
    "npu": PageFormat(128, (0, 1, 2)),  # suits every form of the fused attention, and the scatter operators
}


def page_format(backend: str | None, device: torch.device) -> PageFormat:
    return _FORMATS.get(backend or device.type, _HEAD_MAJOR)
