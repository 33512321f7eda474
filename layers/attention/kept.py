"""Finds the first real tokens of each sequence, which `keep_first` keeps visible."""

import torch
from torch import Tensor

from layers.backends.calls import NOWHERE, Kept, Keys


def find_kept(keys: Keys, count: int, bounds: Tensor | None) -> Kept:
    """Among keys that are not paged."""
    key, value, mask = keys[:3]
    batch, length = key.shape[:2]
    ranks = torch.arange(min(count, length), device=key.device)
    ends: Tensor | int = length
    if bounds is None:
        rows, ranks = torch.arange(batch, device=key.device)[:, None], ranks.repeat(batch, 1)
        positions = ranks if mask is None else torch.searchsorted(mask.cumsum(dim=1), ranks + 1)
    else:
        edges = bounds.to(key.device)[:, None]
        rows, ends, positions = edges.new_zeros(()), edges[1:], edges[:-1] + ranks
        if mask is not None:
            earlier = torch.nn.functional.pad(mask[0].cumsum(dim=0), (1, 0))
            positions = torch.searchsorted(earlier[1:], earlier[edges[:-1]] + ranks + 1)
    found = positions < ends
    real, tokens = found[:, :, None, None], positions.where(found, 0)
    return Kept(
        key[rows, tokens].where(real, 0), value[rows, tokens].where(real, 0), positions.where(found, NOWHERE)
    )
