"""The state of a cache, and every way in which it changes.

Each change prepares a new `State` beside the old one, and then takes it in a single assignment. So
wherever an error or a Ctrl-C strikes, the cache is as it was before the change or as it is after.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers import checks
from layers.backends.calls import Paging
from layers.backends.calls.attention import packed_positions
from layers.backends.page_format import page_format
from layers.backends.tables import OwnPaging
from layers.cache.batch import Batch, LayerCache
from layers.cache.columns import Columns
from layers.cache.pages import Kind, Pages
from layers.cache.sequences import Sequences
from layers.cache.table import PageTable
from layers.tracing import readable

Writes = Sequence[Callable[[], object]]


class State(NamedTuple):
    sequences: Sequences
    columns: Columns
    tables: tuple[PageTable, ...]  # for each kind of layer
    masks: tuple[Pages, ...]  # likewise; empty pages until a step has had a mask
    layers: tuple[Pages, ...]


class Share(NamedTuple):
    """The part of a step that only some rows of a cache take, with `counts` tokens each."""

    rows: Sequence[int]
    counts: Sequence[int]


@dataclass
class Step:
    """A planned step. Run the layers with it, then give it to `Ledger.commit`, or drop it."""

    after: State
    batches: list[Batch]  # for each kind of layer
    kinds: list[int]  # each layer's
    positions: Tensor | None = None  # of its tokens, [R or 1, S] or packed [1, T]

    def last_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """`[R, count, ...]`, or all if `count` is 0. Of packed rows it takes the last one."""
        totals = self.batches[0].paging.totals
        return hidden[:, -count:] if totals is None else hidden[0, totals[1:] - 1, None]

    def layer(self, index: int) -> LayerCache:
        return LayerCache(self.after.layers[index], self.batches[self.kinds[index]])


class Ledger:
    def __init__(self, layers: list[Pages], rollback: int, max_length: int | None) -> None:
        """`layers` are blank, and say what each layer stores."""
        self.layers, self.rollback = layers, checks.integer("rollback", rollback, 0)
        self.max_length = None if max_length is None else checks.integer("max_length", max_length)
        self._kinds = list(dict.fromkeys(pages.kind for pages in layers))
        self._kind_numbers = [self._kinds.index(pages.kind) for pages in layers]
        self._has_window = any(kind.window is not None for kind in self._kinds)
        # Only layers without a window fill up.
        self._limit = self.max_length if any(kind.window is None for kind in self._kinds) else None
        self._held: tuple[State | None, Writes] = None, ()

    def state(self) -> State | None:
        """None before the first step. Writes that a commit left undone are done now; twice does no harm."""
        state, writes = self._held
        if writes:
            for write in writes:
                write()
            self._held = state, ()
        return state

    def lengths(self) -> tuple[int, ...]:
        state = self.state()
        return () if state is None else state.sequences.read()

    def length(self) -> int:
        state = self.state()
        return 0 if state is None else state.columns.length(state.sequences.read())

    def nbytes(self) -> int:
        state = self.state()
        return 0 if state is None else sum(x.nbytes for p in state.masks + state.layers for x in p.tensors())

    def nbytes_for(self, tokens: int) -> int:
        """Of the keys and values of one row of `tokens`, judging by the tokens so far."""
        state, total = self.state(), 0
        for pages, kind in zip(state.layers, self._kind_numbers, strict=True) if state else ():
            table = state.tables[kind]  # type: ignore[union-attr]
            slots = tokens if table.window is None else (table.most_pages or 0) * table.page_size
            total += pages.bytes_per_token() * min(tokens, slots + pages.kind.keep_first)
        return total

    def check_step(self, counts: Sequence[int]) -> None:
        """Refuses to give each row `counts` more tokens, before any has had them."""
        lengths = self.lengths() or (0,) * len(counts)
        self._check_rows(len(lengths), [len(counts), max(counts)])
        self._check_room(max(map(sum, zip(lengths, counts, strict=True))), max(counts))

    def plan(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        rows: int | None = None,
        share: Share | None = None,
        expected: Sequence[int] | None = None,
        positions: bool = False,
    ) -> Step:
        """Changes nothing that a later step could notice.

        Args:
            tokens: Any tensor `[B, S, ...]` of the step. With `share` it is `[R, S]`, or packed `[1, T]` if
                the counts differ.
            mask: `[B, S]`, true for a real token. Not with `share`.
            rows: With `share`, how many rows the cache has.
            expected: For each row, a length worth making room for at once.
            positions: Whether to give the tokens' positions too.
        """
        rows, count = rows or tokens.shape[0], tokens.shape[1]
        state = self.state() or self._empty(rows, tokens.device)
        before = state.sequences
        self._check_rows(before.lengths.shape[0], tokens.shape if share is None else [rows])
        if before.lengths.device != tokens.device:
            raise ValueError(f"the cache is on {before.lengths.device}, got {checks.describe(tokens)}")
        if share is not None and list(share.rows) == list(range(rows)) and tokens.shape[0] == rows:
            share = None
        on_host = self.max_length is None or not torch.compiler.is_compiling()
        after = before.advanced(count if share is None else _counts_by_row(share, rows), mask, on_host)

        tables, fits = state.tables, None
        if after.known is not None:
            self._check_room(max(after.known), count)
            tables = tuple([table.with_room(after.known, expected) for table in tables])
        elif self._limit is not None:
            fits = after.lengths.max() <= self._limit
            torch._assert_async(fits, "the cache is full: it has reached its max_length")

        own = _StepRows(before, after, share, tokens)
        masks = state.masks
        if after.real is not None and before.real is None:  # those of a failed step may hold its bits
            masks = tuple([bits.blank() for bits in masks])
        batches = [own.batch(kind, table, fits) for kind, table in zip(self._kinds, tables, strict=True)]
        if after.real is not None:
            real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
            for batch, bits in zip(batches, masks, strict=True):
                batch.store_mask(bits, real)
        state = State(after, state.columns, tables, masks, state.layers)
        return Step(state, batches, self._kind_numbers, own.positions(mask) if positions else None)

    def commit(self, step: Step) -> None:
        self._held = step.after, [write for batch in step.batches for write in batch.at_commit]
        self.state()

    def mark(self) -> None:
        """Lines the rows up for `length` and `rewind`, before steps that not all of them take alike."""
        if (state := self.state()) is not None:
            self._held = state._replace(columns=state.columns.marked(state.sequences.read())), ()

    def release(self, row: int) -> None:
        """Empties a row of a cache that never had a mask. `length` and `rewind` then mean nothing."""
        if (state := self.state()) is not None:
            lengths = tuple(0 if other == row else n for other, n in enumerate(state.sequences.read()))
            tables = tuple(table.released(row) for table in state.tables)
            self._held = state._replace(sequences=state.sequences.cut_to(lengths, None), tables=tables), ()

    def rewind(self, n: int) -> None:
        state, length = self.state(), self.length()
        earliest = max(state.columns.peak, length) - self.rollback if state and self._has_window else 0
        most = max(0, min(length, length - earliest))
        if checks.integer("n", n, 0) > most:
            limit = f" and rollback={self.rollback}" if self._has_window else ""
            raise ValueError(f"cannot rewind {n} tokens: at most {most} with length {length}{limit}")
        if state is None or n == 0:
            return
        sequences, real_dropped = state.sequences, None
        columns, lengths = state.columns.rewound(sequences.read(), length - n)
        if sequences.real is not None:
            paging = Paging(state.tables[0].tensor, state.tables[0].page_size, sequences.lengths)
            last = paging.last_positions(n)
            bits = state.masks[0].stored[0][paging.locate(last.clamp(min=0))][..., 0, 0]
            real_dropped = (bits & (last >= last.new_tensor(lengths)[:, None])).sum(dim=1)
        self._held = state._replace(sequences=sequences.cut_to(lengths, real_dropped), columns=columns), ()

    def select(self, rows: Sequence[int] | Tensor) -> None:
        index, state = torch.as_tensor(rows), self.state()
        if index.dim() != 1 or len(index) == 0:
            raise ValueError(f"rows must be a list of at least one row number, got shape {list(index.shape)}")
        checks.integer_tensor("rows", index)
        if state is None:
            raise ValueError("the cache has no rows to select before its first call")
        numbers, count = index.tolist(), len(state.sequences.lengths)
        if not 0 <= min(numbers) <= max(numbers) < count:
            raise ValueError(f"rows must be from 0 to {count - 1}, got {numbers}")
        self._held = self._selected(state, numbers), ()

    def __getstate__(self) -> dict[str, Any]:
        """Every kind of copy gets tensors of its own: `multiprocessing` would move ours, and share them."""
        state = self.state()
        return {**vars(self), "_held": (state and self._selected(state, range(len(self.lengths()))), ())}

    def _selected(self, state: State, rows: Sequence[int]) -> State:
        index = state.sequences.lengths.new_tensor(rows)
        tables, sources = zip(*(table.selected(rows) for table in state.tables), strict=True)
        layers = zip(state.layers, self._kind_numbers, strict=True)
        return State(
            state.sequences.selected(rows, lambda tensor: tensor[index]),
            state.columns.selected(state.sequences.read(), rows),
            tables,
            tuple(bits.selected(own, index) for bits, own in zip(state.masks, sources, strict=True)),
            tuple(pages.selected(sources[kind], index) for pages, kind in layers),
        )

    def _empty(self, rows: int, device: torch.device) -> State:
        kinds, size = self._kinds, page_format(self.layers[0].backend, device).size
        return State(
            Sequences.empty(rows, max([kind.keep_first for kind in kinds]), device),
            Columns(((0, (0,) * rows),)),
            tuple(
                [PageTable.empty(k.window, self.rollback, self.max_length, size, rows, device) for k in kinds]
            ),
            tuple([Pages(Kind(kind.window, 0), values_in_keys=True) for kind in kinds]),
            tuple([pages.blank() for pages in self.layers]),
        )

    def _check_rows(self, held: int, shape: Sequence[int]) -> None:
        if shape[0] != held:
            raise ValueError(f"the cache holds batch size {held}, got {shape[0]} in {list(shape)}")

    def _check_room(self, length: int, count: int) -> None:
        if self._limit is not None and length > self._limit:
            raise ValueError(
                f"{count} more tokens would make {length}, past the cache's max_length {self._limit}"
            )


def _counts_by_row(share: Share, rows: int) -> list[int]:
    counts = dict(zip(*share, strict=True))
    return [counts.get(row, 0) for row in range(rows)]


class _StepRows:
    """The rows that take part in a step, from which each kind of layer gets its `Batch`."""

    def __init__(self, before: Sequences, after: Sequences, share: Share | None, tokens: Tensor) -> None:
        self.before, self.after, self.tokens = before, after, tokens.shape[1]
        self.index = None if share is None else after.lengths.new_tensor(share.rows)
        self.lengths = self.pick(after.lengths)
        self.known, self.counts = after.known, [self.tokens] * after.lengths.shape[0]
        self.totals = None
        if share is not None and after.known is not None:
            self.known, self.counts = tuple(after.known[row] for row in share.rows), list(share.counts)
            if len(set(self.counts)) > 1:
                self.totals = torch.tensor([0, *accumulate(self.counts)], device="cpu")
        self.on_host = None
        if self.known is not None and not self.lengths.is_cpu:
            self.on_host = torch.tensor(self.known, device="cpu"), self.totals
            self.totals = None if self.totals is None else self.totals.to(self.lengths.device)

    def pick(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else tensor[self.index]

    def batch(self, kind: Kind, table: PageTable, fits: Tensor | None) -> Batch:
        paging = OwnPaging(self.pick(table.tensor), table.page_size, self.lengths, self.totals, self.on_host)
        if self.known is None:
            staged = table.overwrites(None, self.tokens)
        else:
            staged = any(table.overwrites(end - n, n) for end, n in zip(self.known, self.counts, strict=True))
        kept = self.pick(self.after.kept[:, : kind.keep_first]) if kind.keep_first else None
        return Batch(table, paging, staged, self.index, kept, self._adds_kept(kind.keep_first), fits)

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
        ends, totals = self.pick(self.after.next_positions()), self.totals
        if self.on_host is not None and self.after.real is None:
            ends, totals = self.on_host  # where the rotary table can check them for free
        if totals is None:
            return ends[:, None] + torch.arange(-self.tokens, 0, device=ends.device)
        return packed_positions(ends, totals, self.tokens)[1][None]
