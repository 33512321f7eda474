"""These records find a step's tokens by row and position, and the earlier ones in a ring buffer."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends.ops.attention import Paging, packed_positions


class Places(NamedTuple):
    """This holds the row and the position of each token of a call, both `[B, S]`."""

    rows: Tensor
    positions: Tensor

    @staticmethod
    def of(paging: Paging, tokens: int) -> "Places":
        if paging.cu_seqlens is not None:
            rows, positions = packed_positions(paging.lengths, paging.cu_seqlens, tokens)
            return Places(rows[None], positions[None])
        return Places._batched(paging.last_positions(tokens))

    @staticmethod
    def from_start(batch: int, tokens: int, device: torch.device) -> "Places":
        return Places._batched(torch.arange(tokens, device=device).expand(batch, -1))

    @staticmethod
    def _batched(positions: Tensor) -> "Places":
        rows = torch.arange(positions.shape[0], device=positions.device)
        return Places(rows[:, None].expand_as(positions), positions)


class History(NamedTuple):
    """`recent` is the call's own tokens, `[B, S, C]`. Without `paging` they are the first of their rows."""

    recent: Tensor
    ring: Tensor | None = None  # [pages, page_size, 1, C]
    paging: Paging | None = None

    def at(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Gather `[*positions.shape, C]`. Zeros precede a row, and its last token repeats past its end."""
        recent, ring, paging = self
        tokens, begun = recent.shape[1], (positions >= 0)[..., None]
        if ring is None or paging is None:
            return recent[rows, positions.clamp(0, tokens - 1)].where(begun, 0)
        behind_end = (paging.lengths[rows] - positions).clamp(min=1)
        if paging.cu_seqlens is None:
            is_recent, found = behind_end <= tokens, recent[rows, (tokens - behind_end).clamp(min=0)]
        else:
            index = paging.cu_seqlens[rows + 1] - behind_end
            is_recent, found = index >= paging.cu_seqlens[rows], recent[0, index.clamp(min=0)]
        earlier = ring[:, :, 0][paging.locate(positions.clamp(min=0), rows)]
        return found.where(is_recent[..., None], earlier).where(begun, 0)

    def delayed(self, by: int) -> Tensor:
        """Return for each recent token the one `by` positions before it."""
        tokens = self.recent.shape[1]
        if self.paging is None or by == 0:
            return F.pad(self.recent, (0, 0, by, 0))[:, :tokens]
        rows, positions = Places.of(self.paging, tokens)
        return self.at(rows, positions - by)
