"""Which rows of a cache take part in a step, and with how many tokens."""

from itertools import accumulate

import torch
from torch import Tensor

from layers._support.torch_state import readable
from layers.backends.ops.attention import packed_positions
from layers.backends.vendor.block_tables import OwnPaging
from layers.cache.block_table import BlockTable
from layers.cache.lengths import ActiveRows, RowLengths
from layers.cache.step_metadata import StepMetadata
from layers.cache.storage import Grouped, Kind, entries_for


class StepRows:
    """The rows that take part in a step, from which each kind of layer gets its `StepMetadata`."""

    def __init__(
        self, before: RowLengths, after: RowLengths, share: ActiveRows | None, tokens: Tensor
    ) -> None:
        self.before, self.after, self.tokens = before, after, tokens.shape[1]
        self.share = share
        self.index = None if share is None else after.lengths.new_tensor(share.rows)
        self.lengths = self.pick(after.lengths)
        self.known, self.counts = after.known, [self.tokens] * after.lengths.shape[0]
        self.cu_seqlens = None
        if share is not None and after.known is not None:
            self.known, self.counts = tuple(after.known[row] for row in share.rows), list(share.counts)
            if len(set(self.counts)) > 1:
                self.cu_seqlens = torch.tensor([0, *accumulate(self.counts)], device="cpu")
        self.on_host = None
        if self.known is not None and not self.lengths.is_cpu:
            self.on_host = torch.tensor(self.known, device="cpu"), self.cu_seqlens
            self.cu_seqlens = None if self.cu_seqlens is None else self.cu_seqlens.to(self.lengths.device)

    def pick(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else tensor[self.index]

    def extents(self) -> list[tuple[int, int, int]]:
        """Each row's number, and its length before and after."""
        assert self.known is not None
        rows = range(len(self.known)) if self.share is None else self.share.rows
        return [(row, end - n, end) for row, end, n in zip(rows, self.known, self.counts, strict=True)]

    def _groups(self, kind: Grouped, table: BlockTable) -> StepMetadata:
        """An entry for each group that has one of the step's tokens, so a decode step always has one."""
        ends = [entries_for(kind, end) for _, _, end in self.extents()]
        counts = [last - begin // kind.rate for last, (_, begin, _) in zip(ends, self.extents(), strict=True)]
        level, lengths = len(set(counts)) == 1, torch.tensor(ends, device="cpu")
        cu_seqlens = None if level else torch.tensor([0, *accumulate(counts)], device="cpu")
        device, on_host = table.tensor.device, None if table.tensor.is_cpu else (lengths, cu_seqlens)
        cu_seqlens = None if cu_seqlens is None else cu_seqlens.to(device)
        paging = OwnPaging(self.pick(table.tensor), table.page_size, lengths.to(device), cu_seqlens, on_host)
        entries = counts[0] if level else sum(counts)
        return StepMetadata(table, self.after.known, paging, entries, False, self.index, None, False, None)

    def batch(self, kind: Kind | Grouped, table: BlockTable, fits: Tensor | None) -> StepMetadata:
        if isinstance(kind, Grouped):
            return self._groups(kind, table)
        paging = OwnPaging(
            self.pick(table.tensor), table.page_size, self.lengths, self.cu_seqlens, self.on_host
        )
        if self.known is None:
            staged = table.overwrites(None, self.tokens)
        else:
            staged = any(table.overwrites(end - n, n) for end, n in zip(self.known, self.counts, strict=True))
        kept = self.pick(self.after.kept[:, : kind.keep_first]) if kind.keep_first else None
        adds_kept = self._adds_kept(kind.keep_first)
        return StepMetadata(
            table, self.after.known, paging, self.tokens, staged, self.index, kept, adds_kept, fits
        )

    def _adds_kept(self, count: int) -> bool:
        real = self.before.real
        if count == 0 or self.known is None:
            return count > 0
        if real is None:
            return min([end - n for end, n in zip(self.known, self.counts, strict=True)]) < count
        return not readable(real) or int(self.pick(real).min()) < count

    def positions(self, mask: Tensor | None) -> Tensor:
        if mask is not None:
            return (self.before.next_positions()[:, None] + mask.cumsum(dim=1) - 1).clamp(min=0)
        ends, cu_seqlens = self.pick(self.after.next_positions()), self.cu_seqlens
        if self.on_host is not None and self.after.real is None and not ends.is_meta:
            ends, cu_seqlens = self.on_host  # where the rotary table can check them for free
        if cu_seqlens is None:
            return ends[:, None] + torch.arange(-self.tokens, 0, device=ends.device)
        return packed_positions(ends, cu_seqlens, self.tokens)[1][None]
