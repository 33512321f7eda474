"""Which pages each row of a cache owns. Storages with the same retention share one table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

import torch
from torch import Tensor

from layers._support.transfer import integers_on
from layers.backends.ops import NOWHERE

_FIRST_SLOTS = 256  # without a window
_FIRST_WINDOW_SLOTS = 8192  # a larger window is grown into, since it may never fill
_MOST_FIXED_SLOTS = 2**26  # of all rows; more would fit in no memory, and merely listing them takes long


@dataclass
class BlockTable:
    """Gives a row its pages in few, long runs. With a window it stops at a ring, and goes round that.

    It is replaced, never changed.
    """

    window: int | None
    rollback: int
    spare: int  # slots of a ring beyond those that must be kept, so that short chunks need no staging
    max_length: int | None
    page_size: int
    tensor: Tensor  # int32 [B, width]; entries past a row's pages name some other page
    rows: tuple[tuple[int, ...], ...]
    free: tuple[int, ...] = ()
    pages: int = 0  # that each layer's storage must have

    def __post_init__(self) -> None:
        """Work out the limits that every step looks at."""
        size, window = self.page_size, self.window
        slots = self.max_length if window is None else window + self.rollback + self.spare
        self.most_pages = most = None if slots is None else -(-slots // size)  # of one row
        # Every row has room for this many tokens.
        self.room = min([NOWHERE if len(own) == most else len(own) * size for own in self.rows])
        # A longer chunk may take slots of a ring that a query or a rewind still needs.
        self.longest_in_place = NOWHERE if window is None else (most or 0) * size - window - self.rollback + 1

    @staticmethod
    def empty(
        window: int | None,
        rollback: int,
        spare: int,
        max_length: int | None,
        page_size: int,
        rows: int,
        device: torch.device,
    ) -> "BlockTable":
        tensor = torch.zeros(rows, 1, dtype=torch.int32, device=device)
        table = BlockTable(window, rollback, spare, max_length, page_size, tensor, ((),) * rows)
        if max_length is None:
            return table
        slots = (table.most_pages or 0) * page_size
        if rows * slots > _MOST_FIXED_SLOTS:
            raise ValueError(
                f"a cache with a max_length is allocated at once, for at most {_MOST_FIXED_SLOTS:,} tokens; "
                f"got {rows} rows of {slots:,}"
            )
        return table.levelled(slots)

    def overwrites(self, length: int, count: int) -> bool:
        """Say whether the last `count` tokens of a row of `length` would take slots that are still needed."""
        return count > self.longest_in_place and length > (self.most_pages or 0) * self.page_size

    def has_room(self, row: int, length: int) -> bool:
        count = len(self.rows[row])
        return length <= count * self.page_size or count == self.most_pages

    def with_room(self, lengths: Sequence[int], expected: Sequence[int]) -> "BlockTable":
        """Make room for rows of these `lengths`. A row grows by half, or to its `expected` length.

        Rows that are still to begin get their pages too, so that they do not each rebuild the table.
        """
        first = _FIRST_SLOTS if self.window is None else _FIRST_WINDOW_SLOTS
        counts = []
        for row, (own, length, goal) in enumerate(zip(self.rows, lengths, expected, strict=True)):
            if not own and goal >= length:
                counts.append(self._pages_for(goal))
            elif self.has_room(row, length):
                counts.append(len(own))
            else:
                counts.append(self._pages_for(max(first, length + length // 2, goal)))
        return self._grown(counts)

    def levelled(self, slots: int) -> "BlockTable":
        """Make room for this many tokens in every row."""
        return self._grown([max(len(own), self._pages_for(slots)) for own in self.rows])

    def released(self, rows: Collection[int]) -> "BlockTable":
        free = sorted(chain(self.free, *[self.rows[row] for row in rows]))
        left = tuple(() if row in rows else own for row, own in enumerate(self.rows))
        return replace(self, rows=left, free=tuple(free))

    def selected(self, rows: Sequence[int]) -> "BlockTable":
        """Build the table of these rows, over new storage without free pages."""
        counts = [len(self.rows[row]) for row in rows]
        ends = accumulate(counts)
        renumbered = [tuple(range(end - count, end)) for end, count in zip(ends, counts, strict=True)]
        return self._with(renumbered, (), sum(counts))

    def in_use(self, rows: Sequence[int], lengths: Sequence[int]) -> list[int]:
        """List the pages that hold the tokens of these rows, which have these lengths."""
        counts = zip(rows, lengths, strict=True)
        return [page for row, length in counts for page in self.rows[row][: self._pages_for(length)]]

    def _pages_for(self, slots: int) -> int:
        pages = -(-slots // self.page_size)
        return min(pages, self.most_pages or pages)

    def _grown(self, counts: Sequence[int]) -> "BlockTable":
        lacking = sum(counts) - sum([len(own) for own in self.rows]) - len(self.free)
        pages = self.pages
        if lacking > 0:  # growing copies the storage, so rows that come one by one must not each cause it
            pages += max(lacking, pages // 4)
            pages = min(pages, len(counts) * (self.most_pages or pages))
        free, taken, rows = (*self.free, *range(self.pages, pages)), 0, []
        for own, count in zip(self.rows, counts, strict=True):
            rows.append(own + free[taken : taken + count - len(own)])
            taken += count - len(own)
        return self._with(rows, free[taken:], pages)

    def _with(self, rows: Sequence[tuple[int, ...]], free: tuple[int, ...], pages: int) -> "BlockTable":
        # It never narrows, since a recorded or compiled step holds its shape.
        width = max(self.tensor.shape[1], *[len(own) for own in rows])
        padded = [own + (0,) * (width - len(own)) for own in rows]
        tensor = integers_on(self.tensor.device, padded, self.tensor.dtype)
        return BlockTable(
            self.window, self.rollback, self.spare, self.max_length, self.page_size, tensor, tuple(rows),
            free, pages,
        )  # fmt: skip
