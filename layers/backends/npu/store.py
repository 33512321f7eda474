"""These operators write pages in place. Indexed assignment copies strided pages, and has no converter."""

import torch
from torch import Tensor

from layers.backends.npu import devices
from layers.backends.ops import Paging, StoreCall
from layers.backends.reference.pages import writes
from layers.backends.vendor.block_tables import once_per_step
from layers.backends.vendor.refusals import unknown_field_refusal


def is_head_major(pages: Tensor) -> bool | None:
    """Return True for memory `[pages, Nkv, page_size, D]`, False if contiguous, and otherwise None."""
    return False if pages.is_contiguous() else (pages.transpose(1, 2).is_contiguous() or None)


def _targets(call: StoreCall) -> list[Tensor]:
    return [call.pages.key] if call.value is None else [call.pages.key, call.pages.value]


def _refusal(
    call: StoreCall, operator: str, families: tuple[str, ...], dtypes: tuple[torch.dtype, ...]
) -> str | None:
    reason = devices.refusal(operator, families, dtypes, call.pages.key.dtype)
    if reason := reason or unknown_field_refusal(call, "key", "value", "pages", "enabled"):
        return reason
    return "the tokens go to one slice, which a plain copy fills" if call.pages.paging is None else None


def _places(call: StoreCall) -> tuple[Paging, Tensor, Tensor]:
    assert call.pages.paging is not None
    return call.pages.paging, *call.pages.paging.new_places(call.key.shape[1])


def pair_refusal(call: StoreCall) -> str | None:
    if reason := _refusal(call, "npu_scatter_pa_kv_cache", ("A2", "A3", "950"), devices.HALF_DTYPES):
        return reason
    if torch.compiler.is_compiling():
        return "TorchAir has no converter for its in-place form"
    key, value = call.pages[:2]
    if call.value is None or not (key.is_contiguous() and value.is_contiguous()):
        return "it takes keys and values in two tensors of contiguous pages"
    return None


def scatter_pair(call: StoreCall) -> None:
    paging, page, slot = _places(call)
    slots = once_per_step(paging, "slots", lambda: (page * paging.page_size + slot).flatten())
    (key_pages, key), (value_pages, value) = writes(call, (page, slot))
    key, value = (x.flatten(0, 1).contiguous() for x in (key, value))
    torch.autograd.graph.increment_version((key_pages, value_pages))  # a vendor's operator may not
    # The default mode is for pages in the NZ format.
    devices.library().npu_scatter_pa_kv_cache(key, value, key_pages, value_pages, slots, cache_mode="Norm")


def each_refusal(call: StoreCall) -> str | None:
    if reason := _refusal(
        call, "npu_scatter_nd_update_", ("910", "310P", "A2", "A3", "950"), devices.ALL_DTYPES
    ):
        return reason
    for pages in _targets(call):
        if is_head_major(pages) is None:
            return "it would copy pages that are not contiguous, by token or by head"
    return None


def scatter_each(call: StoreCall) -> None:
    paging, page, slot = _places(call)
    places = once_per_step(paging, "places", lambda: torch.stack((page, slot), dim=-1).flatten(0, 1))
    for pages, new in writes(call, (page, slot)):
        indices = places
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(pages)
        if is_head_major(pages):
            heads = torch.arange(pages.shape[2], device=pages.device)
            indices = torch.stack(torch.broadcast_tensors(places[:, :1], heads, places[:, 1:]), dim=-1)
            pages = pages.transpose(1, 2)
        devices.library().npu_scatter_nd_update_(pages, indices, new.flatten(0, 1))
