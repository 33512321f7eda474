"""Which pages each row of a cache owns. Layers with the same window share one table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

_FIRST_SLOTS = 256  # without a window
_FIRST_WINDOW_SLOTS = 8192  # a larger window is grown into, since it may never fill


@dataclass(frozen=True)
class PageTable:
    """A row gets its pages in few, long runs. With a window it stops at a ring, and goes round that."""

    window: int | None
    rollback: int
    spare: int  # slots of a ring beyond those that must be kept, so that short chunks need no staging
    max_length: int | None
    page_size: int
    tensor: Tensor  # int32 [B, width]; entries past a row's pages name some other page
    rows: tuple[tuple[int, ...], ...]
    free: tuple[int, ...] = ()
    pages: int = 0  # that each layer's storage must have

    @staticmethod
    def empty(
        window: int | None,
        rollback: int,
        spare: int,
        max_length: int | None,
        page_size: int,
        rows: int,
        device: torch.device,
    ) -> "PageTable":
        tensor = torch.zeros(rows, 1, dtype=torch.int32, device=device)
        table = PageTable(window, rollback, spare, max_length, page_size, tensor, ((),) * rows)
        return table if max_length is None else table._grown([table.most_pages or 0] * rows)

    @property
    def most_pages(self) -> int | None:
        """Of one row."""
        slots = self.max_length if self.window is None else self.window + self.rollback + self.spare
        return None if slots is None else -(-slots // self.page_size)

    def overwrites(self, length: int | None, count: int) -> bool:
        """Whether `count` more tokens would take slots that a query or a rewind may still need."""
        if self.window is None or self.most_pages is None:
            return False
        ring = self.most_pages * self.page_size
        return count > ring - self.window - self.rollback + 1 and (length is None or length + count > ring)

    def with_room(self, lengths: Sequence[int], expected: Sequence[int] | None) -> "PageTable":
        """For rows of these `lengths`. One that must grow does so by half, or to the length `expected`."""
        most, size = self.most_pages, self.page_size
        first = _FIRST_SLOTS if self.window is None else _FIRST_WINDOW_SLOTS
        wanted = {}
        for row, (own, length) in enumerate(zip(self.rows, lengths, strict=True)):
            if length > len(own) * size and len(own) != most:
                slots = max(first, length + length // 2)
                if expected is not None and expected[row] >= length:
                    slots = expected[row] if not own else max(slots, expected[row])
                wanted[row] = min(-(-slots // size), most or slots)
        if not wanted:
            return self
        return self._grown([wanted.get(row, len(own)) for row, own in enumerate(self.rows)])

    def released(self, row: int) -> "PageTable":
        if self.max_length is not None:
            return self
        rows = tuple(() if other == row else own for other, own in enumerate(self.rows))
        return replace(self, rows=rows, free=tuple(sorted(self.free + self.rows[row])))

    def selected(self, rows: Sequence[int]) -> tuple["PageTable", Tensor]:
        """The table over new storage without free pages, and for each of its pages the old one."""
        counts = [len(self.rows[row]) for row in rows]
        ends = accumulate(counts)
        renumbered = [tuple(range(end - count, end)) for end, count in zip(ends, counts, strict=True)]
        sources = self.tensor.new_tensor([*chain.from_iterable(self.rows[row] for row in rows)])
        return self._with(renumbered, (), sum(counts)), sources

    def _grown(self, counts: Sequence[int]) -> "PageTable":
        lacking = sum(counts) - sum([len(own) for own in self.rows]) - len(self.free)
        pages = self.pages
        if lacking > 0:  # growing copies the storage, so rows that come one by one must not each cause it
            pages += max(lacking, pages // 4)
            pages = min(pages, len(counts) * (self.most_pages or pages))
        free, rows = (*self.free, *range(self.pages, pages)), []
        for own, count in zip(self.rows, counts, strict=True):
            rows.append(own + free[: count - len(own)])
            free = free[count - len(own) :]
        return self._with(rows, free, pages)

    def _with(self, rows: Sequence[tuple[int, ...]], free: tuple[int, ...], pages: int) -> "PageTable":
        # It never narrows, since a recorded or compiled step holds its shape.
        width = max(self.tensor.shape[1], *[len(own) for own in rows])
        tensor = self.tensor.new_tensor([own + (0,) * (width - len(own)) for own in rows])
        return PageTable(
            self.window, self.rollback, self.spare, self.max_length, self.page_size, tensor, tuple(rows),
            free, pages,
        )  # fmt: skip
