"""Finds the first real tokens of each sequence, which `keep_first` keeps visible."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import capped, readable
from layers.backends.ops import NOWHERE, Kept, Keys


def find_kept(keys: Keys, count: int, cu_seqlens_k: Tensor | None) -> Kept:
    """Copy the first `count` real tokens of each sequence out of keys that are not paged."""
    key, value, mask = keys[:3]
    batch, length = key.shape[:2]
    longest = (
        int(cu_seqlens_k.diff().max()) if cu_seqlens_k is not None and readable(cu_seqlens_k) else length
    )
    ranks = torch.arange(capped(count, longest), device=key.device)
    ends: Tensor | int = length
    if cu_seqlens_k is None:
        rows = torch.arange(batch, device=key.device)[:, None]
        begins = torch.zeros_like(rows)
    else:
        # An empty sequence follows the last. A graph would otherwise set a pack of only one apart.
        begins = cu_seqlens_k.to(key.device)[:, None]
        rows, ends = torch.zeros_like(begins), begins.roll(-1, 0)
    positions = begins + ranks if mask is None else _real_tokens(mask, rows, begins, ranks)
    found = positions < ends
    real, tokens = found[:, :, None, None], positions.where(found, 0)
    return Kept(
        key[rows, tokens].where(real, 0), value[rows, tokens].where(real, 0), positions.where(found, NOWHERE)
    )


def _real_tokens(mask: Tensor, rows: Tensor, begins: Tensor, ranks: Tensor) -> Tensor:
    """Find where the real tokens of these ranks lie, counted from `begins`. ONNX has no `searchsorted`."""
    length = mask.shape[1]
    counts = mask.long().cumsum(dim=1)
    earlier = F.pad(counts, (1, 0))
    # The nth real token is listed at n, and all padding at 0. One more place says that there is none.
    tokens = torch.arange(length, device=mask.device).expand_as(counts)
    listed = torch.full_like(F.pad(counts, (1, 1)), NOWHERE).scatter(1, counts * mask, tokens)
    return listed[rows, (earlier[rows, begins] + ranks).clamp(max=length) + 1]
