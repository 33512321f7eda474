"""A table that a caller assigns to `cos_sin_cache` replaces the scaling rule."""

import torch
from torch import Tensor

from layers._support import checks
from layers._support.transfer import uploaded
from layers.rotary.arguments import highest_position


def check_cache(cache: Tensor, rotary_dim: int) -> None:
    checks.float_tensor("cos_sin_cache", cache)
    if cache.dim() != 2 or cache.shape[0] == 0 or cache.shape[1] != rotary_dim:
        raise ValueError(f"cos_sin_cache must have shape [rows, {rotary_dim}], got {list(cache.shape)}")


def is_cast_of(cache: Tensor, source: Tensor | None) -> bool:
    if source is None or source.is_meta or cache.requires_grad:
        return False
    return cache.shape == source.shape and (cache.is_meta or torch.equal(cache, source.to(cache)))


def full_width(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Split rows laid out `[c, s]` into rows `[c, c]` and `[s, s]`."""
    cos, sin = cache.chunk(2, dim=-1)
    return torch.cat((cos, cos), dim=-1), torch.cat((sin, sin), dim=-1)


def assigned_rows(cache: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Look up float32 cos and sin. A position outside the table gives NaN if it cannot be checked."""
    highest, count = highest_position(positions), cache.shape[0]
    if highest is not None and highest >= count:
        raise ValueError(
            f"positions must be below the {count} rows of the assigned cos_sin_cache, got {highest}"
        )
    positions = uploaded(positions, cache.device)
    inside = positions.clamp(0, count - 1)
    rows = torch.embedding(cache, inside).float()
    if highest is None:
        rows = rows.masked_fill((inside != positions)[..., None], torch.nan)
    return full_width(rows)
