"""How many tokens each row of a cache has. All layers share this, and it is replaced, never changed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from layers._support.transfer import integers_on


class ActiveRows(NamedTuple):
    """Names the `rows` that take part in a step, with `counts` tokens each, of a cache with `total` rows."""

    rows: Sequence[int]
    counts: Sequence[int]
    total: int


class RowLengths(NamedTuple):
    lengths: Tensor  # [B], masked tokens included
    known: tuple[int, ...] | None  # the same on the host; None after a compiled step, which must not read it
    real: Tensor | None  # [B], without the masked tokens; None until a step has had a mask
    # [B, K]: where each row's first real tokens are. Those still to come are where they will be if no
    # more is masked, so only a mask or a rewind changes this. K grows with the longest row, up to
    # `keep_first`.
    kept: Tensor

    @staticmethod
    def empty(rows: int, keep_first: int, device: torch.device) -> "RowLengths":
        kept = torch.arange(keep_first, device=device).repeat(rows, 1)
        return RowLengths(torch.zeros(rows, dtype=torch.long, device=device), (0,) * rows, None, kept)

    def read(self) -> tuple[int, ...]:
        return tuple(self.lengths.tolist()) if self.known is None else self.known

    def next_positions(self) -> Tensor:
        """Return each row's next position, `[B]`. Masked tokens take none."""
        return self.lengths if self.real is None else self.real

    def with_room_to_keep(self, count: int, most: int) -> "RowLengths":
        """Make a place in `kept` for each row's next `count` tokens, up to `most` places."""
        width = held = self.kept.shape[1]
        while width < most and width < max(self.read()) + count:
            width = min(2 * width, most)
        if width == held:
            return self
        ranks = torch.arange(held, width, device=self.kept.device)
        more = (self.lengths - self.next_positions())[:, None] + ranks
        return self._replace(kept=torch.cat((self.kept, more), dim=1))

    def advanced(self, counts: int | ActiveRows, mask: Tensor | None, on_host: bool) -> "RowLengths":
        """Add `counts` tokens to every row, or to some. A `mask` is `[B, counts]`."""
        added: Tensor | int
        if isinstance(counts, int):
            added, known = counts, tuple([length + counts for length in self.read()]) if on_host else None
        else:
            # Only the step's own rows take any Python, since there may be thousands of others.
            lengths, added = list(self.read()), torch.zeros_like(self.lengths)
            for row, count in zip(counts.rows, counts.counts, strict=True):
                lengths[row] += count
            rows, own = integers_on(added.device, [counts.rows, counts.counts])
            known, added[rows] = tuple(lengths), own
        if mask is None:
            return RowLengths(
                self.lengths + added, known, None if self.real is None else self.real + added, self.kept
            )
        before, ranks = self.next_positions()[:, None], self._ranks()
        real = before + mask.cumsum(dim=1)
        found = (
            self.lengths[:, None] + torch.searchsorted(real, ranks + 1) + (ranks - real[:, -1:]).clamp(min=0)
        )
        return RowLengths(
            self.lengths + added, known, real[:, -1].clone(), self.kept.where(ranks < before, found)
        )

    def cut_to(self, known: tuple[int, ...], real_dropped: Tensor | None) -> "RowLengths":
        lengths = integers_on(self.lengths.device, known)
        if self.real is None or real_dropped is None:
            return RowLengths(lengths, known, None, self.kept)
        real, ranks = self.real - real_dropped, self._ranks()
        return RowLengths(
            lengths, known, real, self.kept.where(ranks < real[:, None], (lengths - real)[:, None] + ranks)
        )

    def selected(self, rows: Sequence[int], pick: Callable[[Tensor], Tensor]) -> "RowLengths":
        known = self.read()
        real = None if self.real is None else pick(self.real)
        return RowLengths(pick(self.lengths), tuple(known[row] for row in rows), real, pick(self.kept))

    def _ranks(self) -> Tensor:
        rows, count = self.kept.shape
        return torch.arange(count, device=self.kept.device).repeat(rows, 1)
