"""The state of a cache, and every way in which it changes.

Each change prepares a new `State` beside the old one, and then takes it in a single assignment. So
wherever an error or a Ctrl-C strikes, the cache is as it was before the change or as it is after.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import add
from typing import Any

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import assert_async
from layers._support.transfer import integers_on, uploaded
from layers.backends.common.page_format import page_format
from layers.backends.ops import Paging
from layers.backends.ops.recurrence import are_single_tokens
from layers.cache.active_rows import StepRows
from layers.cache.block_table import BlockTable
from layers.cache.lengths import ActiveRows, RowLengths
from layers.cache.padded_length import PaddedLength
from layers.cache.planned_step import Names, State, StepPlan
from layers.cache.recurrent_state import Progress, StateStorage, advanced
from layers.cache.spec import CacheSpec, KVSpec, Retention, RingSpec, Spec, StateSpec
from layers.cache.storage import Moves, Storage

_FIRST_KEPT = 256  # places for kept tokens; a larger `keep_first` is grown into, since it may never fill
_MOST_FIXED_KEPT = 2**16  # in a cache of fixed size, which has all its places from the start

Writes = Sequence[Callable[[], object]]


def _numbered(spec: Spec | CacheSpec, dtype: torch.dtype | None, storages: list[Storage]) -> Names:
    """Add an empty storage to the list for each that `spec` names."""
    if isinstance(spec, KVSpec):
        storages.append(Storage(spec.retention, dtype, spec.values_in_keys, spec.backend))
    elif isinstance(spec, RingSpec):
        storages.append(Storage(Retention(spec.tokens), None, True, spec.backend))
    elif isinstance(spec, StateSpec):
        storages.append(StateStorage(Retention(spec.tokens), backend=spec.backend))
    else:
        return {name: _numbered(part, dtype, storages) for name, part in spec.items()}
    return len(storages) - 1


class CacheManager:
    """Owns a cache's `State`. Layers reach it through a step, and generation through the methods below."""

    def __init__(
        self, spec: CacheSpec, rollback: int, max_length: int | None, dtype: torch.dtype | None
    ) -> None:
        checks.optional_dtype("dtype", dtype)
        self._blanks: list[Storage] = []
        self.names = {name: _numbered(part, dtype, self._blanks) for name, part in spec.items()}
        self.rollback = checks.integer("rollback", rollback, 0)
        self.max_length = None if max_length is None else checks.integer("max_length", max_length)
        retentions = dict.fromkeys(storage.retention for storage in self._blanks)
        self._retentions = sorted(retentions, key=lambda retention: retention.rate is not None)
        self._keep_first = max([retention.keep_first for retention in retentions])
        if self.max_length is not None:
            checks.integer("keep_first of a cache with a max_length", self._keep_first, 0, _MOST_FIXED_KEPT)
        self._recurrent = [own.retention for own in self._blanks if isinstance(own, StateStorage)]
        # States and groups are planned from lengths on the host.
        self._reads_lengths = bool(self._recurrent) or self._retentions[-1].rate is not None
        self.has_window = any(retention.window is not None for retention in retentions)
        # Only layers without a window fill up.
        self.limit = self.max_length if any(retention.window is None for retention in retentions) else None
        self._expected: dict[int, int] = {}
        self._spare = 0
        self._level: int | None = None
        self._held: tuple[State | None, Writes] = None, ()

    def prepare(self, draft_tokens: int, graph_length: int | None) -> None:
        """Shape a new cache for generation.

        Args:
            draft_tokens: Rings get this many spare slots, so that a step which verifies needs no staging.
            graph_length: If set, all rows hold room for the same power of two above this, which doubles when
                one outgrows it. So a graph seldom meets a new shape.
        """
        self._spare, self._level = draft_tokens, graph_length

    def suits_graphs(self) -> bool:
        return self.max_length is not None or self._level is not None

    def expect(self, row: int, length: int) -> None:
        """Make room for `length` tokens at once, when this row next needs more."""
        self._expected[row] = length

    def state(self) -> State | None:
        """Return the state, after any writes that a commit left undone. Doing those twice does no harm."""
        state, writes = self._held
        if writes:
            for write in writes:
                write()
            self._held = state, ()
        return state

    def lengths(self) -> tuple[int, ...]:
        state = self.state()
        return () if state is None else state.rows.read()

    def length(self) -> int:
        state = self.state()
        return 0 if state is None else state.padded_length.length(state.rows.read())

    def has_mask(self) -> bool:
        """Say whether a step has had one, so that rows of one length may be at different positions."""
        state = self.state()
        return state is not None and state.rows.real is not None

    def nbytes(self) -> int:
        state = self.state()
        return (
            0 if state is None else sum(x.nbytes for p in state.masks + state.storages for x in p.tensors())
        )

    def nbytes_for(self, tokens: int) -> int:
        """Estimate the bytes of one row of `tokens` tokens, judging by the tokens so far."""
        if (state := self.state()) is None:
            return 0
        tables = dict(zip(self._retentions, state.tables, strict=True))
        return sum(storage.nbytes_for(tokens, tables[storage.retention]) for storage in state.storages)

    def check_step(self, counts: Sequence[int]) -> None:
        """Refuse to give each row `counts` more tokens if they would not fit, before any has had them."""
        lengths = self.lengths() or (0,) * len(counts)
        if len(lengths) != len(counts):
            raise ValueError(f"the cache holds batch size {len(lengths)}, got {len(counts)} prompts")
        if self.limit is not None and (longest := max(map(add, lengths, counts))) > self.limit:
            raise self._full(longest, max(counts))

    def state_for(self, rows: int, tokens: Tensor) -> State:
        """Return the present state, or an empty one, after a check that it has `rows` rows on that device."""
        state = self.state() or self._empty(rows, tokens.device)
        lengths = state.rows.lengths
        if lengths.shape[0] != rows:
            raise ValueError(f"the cache holds batch size {len(lengths)}, got {rows} in {list(tokens.shape)}")
        if lengths.device != tokens.device:
            raise ValueError(f"the cache is on {lengths.device}, got {checks.describe(tokens)}")
        return state

    def plan(
        self, tokens: Tensor, mask: Tensor | None, active: ActiveRows | None, verifies: bool = False
    ) -> StepPlan:
        """Work out the state after a step. This changes nothing that a later step could notice.

        Args:
            tokens: Any tensor `[B, S, ...]` of the step. With `active` it is `[R, S]`, or packed `[1, T]` if
                the counts differ.
            mask: `[B, S]`, true for a real token. It does not go with `active`.
        """
        rows, count = tokens.shape[:2]
        state = self.state_for(rows if active is None else active.total, tokens)
        if active is not None and rows == active.total and list(active.rows) == list(range(rows)):
            active = None
        before, tables, masks, progress, fits = state.rows, state.tables, state.masks, state.progress, None
        if self._keep_first:
            before = before.with_room_to_keep(count, self._keep_first)
        on_host = self.max_length is None or self._reads_lengths or not torch.compiler.is_compiling()
        after = before.advanced(count if active is None else active, mask, on_host)
        own = StepRows(before, after, active, count, mask)
        if own.known is not None:
            tables = self._with_room(tables, own)
        elif self.limit is not None:
            fits = after.lengths.max() <= self.limit
            assert_async(fits, "the cache is full: it has reached its max_length")

        metadata = {}
        for retention, table in zip(self._retentions, tables, strict=True):
            metadata[retention] = own.metadata(retention, table, fits)
            if verifies:
                metadata[retention].deferred = []
        if after.real is not None:
            if before.real is None:  # those of a failed step may hold its bits
                masks = tuple([bits.blank() for bits in masks])
            real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
            for each, bits in zip(metadata.values(), masks, strict=True):
                each.store_mask(bits, real)
        if self._recurrent:
            progress, spans = advanced(progress, own.extents(), self.rollback)
            if not (tokens.is_cpu or torch.compiler.is_compiling()) and are_single_tokens(spans, count):
                spans = uploaded(spans, tokens.device)
            for retention in self._recurrent:
                metadata[retention].spans = spans
        state = State(after, state.padded_length, tables, masks, state.storages, progress)
        return StepPlan(state, metadata, own, verifies)

    def is_routine(self, plan: StepPlan) -> bool:
        """Say whether a graph can run this step: no layer allocates storage, or needs spans from the host."""
        state, device = self.state(), plan.rows.lengths.device
        if state is None or _sizes(state) != _sizes(plan.after):
            return False
        return all(own.spans is None or own.spans.device == device for own in plan.metadata.values())

    def commit(self, plan: StepPlan) -> None:
        """Take the step. One that verifies keeps the pages that it wrote to, but none of its tokens."""
        if plan.verifies:
            state = self.state()
            assert state is not None
            self._held = state._replace(tables=plan.after.tables), ()
            return
        writes: Writes = ()
        for metadata in plan.metadata.values():
            writes = (*writes, *metadata.at_commit)
        self._held = plan.after, writes
        if writes:
            self.state()

    def take(self, state: State) -> None:
        self._held = state, ()

    def accept(self, verified: StepPlan, places: Mapping[int, int]) -> object:
        """Commit the next token of some rows, given its number among all tokens of the `verified` step.

        This is a decode step without the layers: most of what they would store is in its place already.
        It returns a version for `is_at`.
        """
        index = integers_on(verified.rows.lengths.device, list(places.values()))[:, None]
        plan = self.plan(index, None, ActiveRows(list(places), [1] * len(places), len(self.lengths())))
        for retention, metadata in plan.metadata.items():
            for store, tensors in verified.metadata[retention].deferred or ():
                store(metadata, *(x.flatten(0, 1)[index] for x in tensors))
        self.commit(plan)
        return plan.after

    def is_at(self, version: object) -> bool:
        return self.state() is version

    def align_rows(self) -> None:
        """Line the rows up for `length` and `rewind`, before steps that not all of them take alike."""
        if (state := self.state()) is not None:
            self.take(state._replace(padded_length=state.padded_length.marked(state.rows.read())))

    def truncate(self, lengths: Mapping[int, int]) -> None:
        """Shorten some rows of a cache that never had a mask. `length` and `rewind` then mean nothing.

        With a window, the caller stays within `rollback` of a row's greatest length, or empties the row.
        """
        if (state := self.state()) is None or not lengths:
            return
        if emptied := {row for row, length in lengths.items() if length == 0}:
            progress = tuple(Progress() if row in emptied else own for row, own in enumerate(state.progress))
            state = state._replace(progress=progress)
            if not self.suits_graphs():
                state = state._replace(tables=tuple(own.released(emptied) for own in state.tables))
        known = tuple(lengths.get(row, length) for row, length in enumerate(state.rows.read()))
        self.take(state._replace(rows=state.rows.cut_to(known, None)))

    def rewind(self, n: int) -> None:
        state, length = self.state(), self.length()
        earliest = max(state.padded_length.peak, length) - self.rollback if state and self.has_window else 0
        most = max(0, min(length, length - earliest))
        if checks.integer("n", n, 0) > most:
            limit = f" and rollback={self.rollback}" if self.has_window else ""
            raise ValueError(f"cannot rewind {n} tokens: at most {most} with length {length}{limit}")
        if state is None or n == 0:
            return
        rows, real_dropped = state.rows, None
        padded, lengths = state.padded_length.rewound(rows.read(), length - n)
        if rows.real is not None:
            paging = Paging(state.tables[0].tensor, state.tables[0].page_size, rows.lengths)
            last = paging.last_positions(n)
            bits = state.masks[0].stored[0][paging.locate(last.clamp(min=0))][..., 0, 0]
            real_dropped = (bits & (last >= last.new_tensor(lengths)[:, None])).sum(dim=1)
        self._held = state._replace(rows=rows.cut_to(lengths, real_dropped), padded_length=padded), ()

    def select(self, rows: Sequence[int] | Tensor) -> None:
        index, state = torch.as_tensor(rows), self.state()
        if index.dim() != 1 or len(index) == 0:
            raise ValueError(f"rows must be a list of at least one row number, got shape {list(index.shape)}")
        checks.integer_tensor("rows", index)
        if state is None:
            raise ValueError("the cache has no rows to select before its first call")
        numbers, count = index.tolist(), len(state.rows.lengths)
        if not 0 <= min(numbers) <= max(numbers) < count:
            raise ValueError(f"rows must be from 0 to {count - 1}, got {numbers}")
        self._expected = {}
        self.take(self._selected(state, numbers))

    def __getstate__(self) -> dict[str, Any]:
        """Give every copy tensors of its own: `multiprocessing` would move ours, and share them."""
        state = self.state()
        held = state and self._selected(state, range(len(self.lengths()))), ()
        return {**vars(self), "_held": held, "_expected": dict(self._expected)}

    def _selected(self, state: State, rows: Sequence[int]) -> State:
        to_tensor, known = state.rows.lengths.new_tensor, state.rows.read()
        index, tables, moves = to_tensor(rows), tuple(table.selected(rows) for table in state.tables), {}
        for retention, old, new in zip(self._retentions, state.tables, tables, strict=True):
            lengths = [retention.entries_for(known[row]) for row in rows]
            sources, targets = old.in_use(rows, lengths), new.in_use(range(len(rows)), lengths)
            moves[retention] = Moves(to_tensor(sources), to_tensor(targets), new.pages)
        return State(
            state.rows.selected(rows, lambda tensor: tensor[index]),
            state.padded_length.selected(known, rows),
            tables,
            tuple(bits.selected(own, index) for bits, own in zip(state.masks, moves.values(), strict=True)),
            tuple(storage.selected(moves[storage.retention], index) for storage in state.storages),
            tuple(state.progress[row] for row in rows),
        )

    def _with_room(self, tables: tuple[BlockTable, ...], step: StepRows) -> tuple[BlockTable, ...]:
        longest, lengths = max(step.known or ()), step.after.known or ()
        if self.limit is not None and longest > self.limit:
            raise self._full(longest, step.tokens)
        grown = []
        for retention, table in zip(self._retentions, tables, strict=True):
            entries = retention.entries_for
            if longest <= table.room or all(table.has_room(row, entries(n)) for row, _, n in step.extents()):
                grown.append(table)
            elif self._level is not None:
                grown.append(table.levelled(entries(1 << max(self._level, *lengths).bit_length())))
            else:
                expected = [entries(self._expected.get(row, 0)) for row in range(len(lengths))]
                grown.append(table.with_room([entries(n) for n in lengths], expected))
        return tuple(grown)

    def _empty(self, rows: int, device: torch.device) -> State:
        size, tables = page_format(self._blanks[0].backend, device).size, []
        for retention in self._retentions:
            slots = self.max_length and retention.entries_for(self.max_length)
            tables.append(
                BlockTable.empty(retention.window, self.rollback, self._spare, slots, size, rows, device)
            )
        kept = self._keep_first if self.max_length else min(self._keep_first, _FIRST_KEPT)
        return State(
            RowLengths.empty(rows, kept, device),
            PaddedLength(((0, (0,) * rows),)),
            tuple(tables),
            tuple([Storage(Retention(own.window), values_in_keys=True) for own in self._retentions]),
            tuple([storage.blank() for storage in self._blanks]),
            (Progress(),) * rows,
        )

    def _full(self, length: int, count: int) -> ValueError:
        return ValueError(
            f"{count} more tokens would make {length}, past the cache's max_length {self.limit}"
        )


def _sizes(state: State) -> list[int]:
    return [state.rows.kept.shape[1], *[table.pages for table in state.tables]]
