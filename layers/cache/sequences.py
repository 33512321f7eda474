"""How many tokens each row of a cache has. All layers share this, and it is replaced, never changed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    lengths: Tensor  # [B], masked tokens included
    known: tuple[int, ...] | None  # the same on the host; None after a compiled step, which must not read it
    real: Tensor | None  # [B], without the masked tokens; None until a step has had a mask
    # [B, K]: where each row's first real tokens are. Those still to come are where they will be if no
    # more is masked, so only a mask or a rewind changes this.
    kept: Tensor

    @staticmethod
    def empty(rows: int, keep_first: int, device: torch.device) -> "Sequences":
        kept = torch.arange(keep_first, device=device).repeat(rows, 1)
        return Sequences(torch.zeros(rows, dtype=torch.long, device=device), (0,) * rows, None, kept)

    def read(self) -> tuple[int, ...]:
        return tuple(self.lengths.tolist()) if self.known is None else self.known

    def next_positions(self) -> Tensor:
        """`[B]`: masked tokens take no position."""
        return self.lengths if self.real is None else self.real

    def advanced(self, counts: int | Sequence[int], mask: Tensor | None, on_host: bool) -> "Sequences":
        """With `counts` more tokens in every row, or in each. A `mask` is `[B, counts]`."""
        known = None
        if on_host and isinstance(counts, int):
            known = tuple([length + counts for length in self.read()])
        elif not isinstance(counts, int):
            known = tuple([length + count for length, count in zip(self.read(), counts, strict=True)])
        added = counts if isinstance(counts, int) else self.lengths.new_tensor(counts)
        if mask is None:
            return Sequences(
                self.lengths + added, known, None if self.real is None else self.real + added, self.kept
            )
        before, ranks = self.next_positions()[:, None], self._ranks()
        real = before + mask.cumsum(dim=1)
        found = (
            self.lengths[:, None] + torch.searchsorted(real, ranks + 1) + (ranks - real[:, -1:]).clamp(min=0)
        )
        return Sequences(
            self.lengths + added, known, real[:, -1].clone(), self.kept.where(ranks < before, found)
        )

    def cut_to(self, known: tuple[int, ...], real_dropped: Tensor | None) -> "Sequences":
        lengths = self.lengths.new_tensor(known)
        if self.real is None or real_dropped is None:
            return Sequences(lengths, known, None, self.kept)
        real, ranks = self.real - real_dropped, self._ranks()
        return Sequences(
            lengths, known, real, self.kept.where(ranks < real[:, None], (lengths - real)[:, None] + ranks)
        )

    def selected(self, rows: Sequence[int], pick: Callable[[Tensor], Tensor]) -> "Sequences":
        known = self.read()
        real = None if self.real is None else pick(self.real)
        return Sequences(pick(self.lengths), tuple(known[row] for row in rows), real, pick(self.kept))

    def _ranks(self) -> Tensor:
        rows, count = self.kept.shape
        return torch.arange(count, device=self.kept.device).repeat(rows, 1)
