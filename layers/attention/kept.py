"""Finds the first real tokens of each sequence, which `keep_first` keeps visible."""

import torch
from torch import Tensor

from layers.backends.calls import Kept, Keys


def _pick(key: Tensor, value: Tensor, mask: Tensor | None, ranks: Tensor, ends: Tensor | int) -> Kept:
    """The real tokens of the given `ranks`, `[B, n]`, counted from 0, if they lie before `ends`."""
    positions = ranks if mask is None else torch.searchsorted(mask.cumsum(dim=1), ranks + 1)
    found = (ranks >= 0) & (positions < ends)
    rows, tokens = torch.arange(key.shape[0], device=key.device)[:, None], positions.where(found, 0)
    real = found[:, :, None, None]
    return Kept(
        key[rows, tokens].where(real, 0), value[rows, tokens].where(real, 0), positions.where(found, -1)
    )


def find_kept(keys: Keys, count: int, bounds: list[int] | None) -> Kept:
    """Among keys that are all at hand and in order."""
    key, value, mask = keys.key, keys.value, keys.mask
    batch, length = key.shape[:2]
    ranks = torch.arange(min(count, length), device=key.device)
    if bounds is None:
        return _pick(key, value, mask, ranks.repeat(batch, 1), length)
    edges = torch.tensor(bounds, device=key.device)
    earlier = edges if mask is None else torch.nn.functional.pad(mask[0].cumsum(dim=0), (1, 0))[edges]
    ends = edges[1:].repeat_interleave(len(ranks))
    kept = _pick(key, value, mask, (earlier[:-1, None] + ranks).view(1, -1), ends)
    return Kept(*(tensor[0].unflatten(0, (-1, len(ranks))) for tensor in kept))


def record_kept(kept: Kept, key: Tensor, value: Tensor, mask: Tensor | None, start: int | Tensor) -> None:
    """Fills the free places of `kept`, in place, from new tokens whose first is at position `start`."""
    held = (kept.positions >= 0).sum(dim=1, keepdim=True)
    ranks = torch.arange(kept.positions.shape[1], device=key.device) - held
    new = _pick(key, value, mask, ranks, key.shape[1])
    found = new.positions >= 0
    kept.key.copy_(new.key.where(found[:, :, None, None], kept.key))
    kept.value.copy_(new.value.where(found[:, :, None, None], kept.value))
    kept.positions.copy_((new.positions + start).where(found, kept.positions))
