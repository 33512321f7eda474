"""These functions write tokens into pages, and read them back a small piece at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from layers._support.torch_state import readable
from layers.backends.ops import StoreCall

_MOST_PIECES = 32
# On a device each piece costs several launches.
_LEAST_TOKENS, _LEAST_TOKENS_ON_A_DEVICE = 64, 1024


def writes(
    call: StoreCall, places: tuple[Tensor, Tensor] | tuple[slice, slice]
) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor of pages with the values for its `places`."""
    real = None if call.pages.mask is None else call.pages.mask[places][:, :, None, None]
    pairs = []
    for new, pages in ((call.key, call.pages.key), (call.value, call.pages.value)):
        if new is not None:
            new = (new if real is None else new.where(real, 0)).to(pages.dtype)
            pairs.append((pages, new if call.enabled is None else new.where(call.enabled, pages[places])))
    return pairs


def store(call: StoreCall) -> None:
    tokens, paging = call.key.shape[1], call.pages.paging
    places = (slice(None), slice(-tokens, None)) if paging is None else paging.new_places(tokens)
    for pages, new in writes(call, places):
        pages[places] = new


def pieces(pages: Tensor, page: Tensor, slot: Tensor, real: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield `pages[page, slot]` in `dtype`, split along the tokens. Each piece is valid until the next.

    `page`, `slot` and `real` are `[R, tokens]`. Tokens that are not `real` come as zeros.
    """
    tokens, page_size = page.shape[1], pages.shape[1]
    least = _LEAST_TOKENS if pages.is_cpu else _LEAST_TOKENS_ON_A_DEVICE
    size = tokens if torch.compiler.is_compiling() else max(least, -(-tokens // _MOST_PIECES))
    one_row = readable(page) and len(page) == 1 and tokens > 0
    views = _contiguous_views(pages, page[0] * page_size + slot[0]) if one_row else None
    if views is None:
        for own_page, own_slot, own_real in zip(
            *(x.split(size, dim=1) for x in (page, slot, real)), strict=True
        ):
            yield pages[own_page, own_slot].masked_fill_(~own_real[:, :, None, None], 0).to(dtype)
    elif pages.dtype == dtype:
        yield from views
    else:
        buffer = pages.new_empty((1, min(size, tokens), *pages.shape[2:]), dtype=dtype)
        for view in views:
            yield from (buffer[:, : piece.shape[1]].copy_(piece) for piece in view.split(size, dim=1))


def _contiguous_views(pages: Tensor, slots: Tensor) -> list[Tensor] | None:
    """Return views `[1, tokens, N, D]` of these flat slot indices, or None if it would take too many."""
    page_size, strides = pages.shape[1], pages.stride()
    breaks = slots.diff() != 1
    if strides[0] != page_size * strides[1]:  # one page does not go on into the next
        breaks |= slots[1:] % page_size == 0
    offsets = [0, *(breaks.nonzero()[:, 0] + 1).tolist(), len(slots)]
    if len(offsets) > _MOST_PIECES + 1:
        return None
    firsts = [pages[divmod(first, page_size)] for first in slots[offsets[:-1]].tolist()]
    return [
        first.as_strided((1, end - begin, *first.shape), strides)
        for first, (begin, end) in zip(firsts, pairwise(offsets), strict=True)
    ]
