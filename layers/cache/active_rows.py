"""The rows that take part in a step, from which the storages of each retention get their metadata."""

from itertools import accumulate
from operator import sub

import torch
from torch import Tensor

from layers._support.torch_state import readable
from layers._support.transfer import integers_on, uploaded
from layers.backends.ops.attention import packed_positions
from layers.backends.vendor.block_tables import OwnPaging
from layers.cache.block_table import BlockTable
from layers.cache.lengths import ActiveRows, RowLengths
from layers.cache.spec import Retention
from layers.cache.step_metadata import StepMetadata


class StepRows:
    """Holds the lengths of the `active` rows, or of all, after they have each had `tokens` more."""

    def __init__(
        self,
        before: RowLengths,
        after: RowLengths,
        active: ActiveRows | None,
        tokens: int,
        mask: Tensor | None,
    ) -> None:
        self.before, self.after, self.active, self.tokens, self.mask = before, after, active, tokens, mask
        self.lengths, self.known = after.lengths, after.known
        self.index = self.cu_seqlens = self.on_host = None
        self.counts = [tokens] * len(after.known or ())
        if active is not None and after.known is not None:
            self.index = integers_on(after.lengths.device, active.rows)
            self.lengths = after.lengths[self.index]
            self.known, self.counts = tuple([after.known[row] for row in active.rows]), list(active.counts)
            if len(set(self.counts)) > 1:
                self.cu_seqlens = torch.tensor([0, *accumulate(self.counts)], device="cpu")
        if self.known is not None and not self.lengths.is_cpu:
            self.on_host = torch.tensor(self.known, device="cpu"), self.cu_seqlens
            if self.cu_seqlens is not None:
                self.cu_seqlens = uploaded(self.cu_seqlens, self.lengths.device)

    def extents(self) -> list[tuple[int, int, int]]:
        """List each row's number, and its length before and after."""
        assert self.known is not None
        rows = range(len(self.known)) if self.active is None else self.active.rows
        return [(row, end - n, end) for row, end, n in zip(rows, self.known, self.counts, strict=True)]

    def metadata(self, retention: Retention, table: BlockTable, fits: Tensor | None) -> StepMetadata:
        pages = table.tensor if self.index is None else table.tensor[self.index]
        if retention.rate is not None:
            return self._for_groups(retention.rate, table, pages)
        paging = OwnPaging(pages, table.page_size, self.lengths, self.cu_seqlens, self.on_host)
        metadata = StepMetadata(table, self.after.known, paging, self.tokens, self.index, fits)
        if self.tokens > table.longest_in_place:
            rows = zip(self.known or (), self.counts, strict=True)
            metadata.staged = self.known is None or any(table.overwrites(end, n) for end, n in rows)
        if count := retention.keep_first:
            metadata.kept_positions = self._pick(self.after.kept[:, :count])
            metadata.adds_kept = self._adds_kept(count)
        return metadata

    def positions(self) -> Tensor:
        """Return the tokens' positions, `[R, S]` or packed `[1, T]`. Masked tokens take none."""
        if self.mask is not None:
            return (self.before.next_positions()[:, None] + self.mask.cumsum(dim=1) - 1).clamp(min=0)
        ends, cu_seqlens = self._pick(self.after.next_positions()), self.cu_seqlens
        if self.on_host is not None and self.after.real is None and not ends.is_meta:
            ends, cu_seqlens = self.on_host  # where the rotary table can check them for free
        if cu_seqlens is None:
            return ends[:, None] + torch.arange(-self.tokens, 0, device=ends.device)
        return packed_positions(ends, cu_seqlens, self.tokens)[1][None]

    def _pick(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else tensor[self.index]

    def _for_groups(self, rate: int, table: BlockTable, pages: Tensor) -> StepMetadata:
        """Plan an entry for each group that has one of the step's tokens, so a decode step always has one."""
        ends = [-(-end // rate) for _, _, end in self.extents()]
        counts = [last - begin // rate for last, (_, begin, _) in zip(ends, self.extents(), strict=True)]
        equal, lengths = len(set(counts)) == 1, torch.tensor(ends, device="cpu")
        cu_seqlens = None if equal else torch.tensor([0, *accumulate(counts)], device="cpu")
        device, on_host = pages.device, None if pages.is_cpu else (lengths, cu_seqlens)
        cu_seqlens = None if cu_seqlens is None else uploaded(cu_seqlens, device)
        paging = OwnPaging(pages, table.page_size, uploaded(lengths, device), cu_seqlens, on_host)
        return StepMetadata(table, self.after.known, paging, counts[0] if equal else sum(counts), self.index)

    def _adds_kept(self, count: int) -> bool:
        real = self.before.real
        if self.known is None:
            return True
        if real is None:
            return min(map(sub, self.known, self.counts)) < count
        return not readable(real) or int(self._pick(real).min()) < count
