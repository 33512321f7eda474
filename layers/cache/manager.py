"""The state of a cache, and every way in which it changes.

Each change prepares a new `State` beside the old one, and then takes it in a single assignment. So
wherever an error or a Ctrl-C strikes, the cache is as it was before the change or as it is after.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers.backends.common.page_format import page_format
from layers.backends.ops import Paging
from layers.cache.block_table import BlockTable
from layers.cache.lengths import ActiveRows, RowLengths
from layers.cache.padded_length import PaddedLength
from layers.cache.recurrent_state import Progress, StateStorage, advanced
from layers.cache.rows import StepRows
from layers.cache.step_metadata import LayerCache, StepMetadata
from layers.cache.storage import Grouped, Kind, Moves, Needs, Storage, entries_for

_FIRST_KEPT = 256  # places for kept tokens; a larger `keep_first` is grown into, since it may never fill
_MOST_FIXED_KEPT = 2**16  # in a cache of fixed size, which has all its places from the start

Writes = Sequence[Callable[[], object]]
Form = int | tuple["Form", ...]  # a layer's `Needs`, with the number of each pages in their place


class State(NamedTuple):
    sequences: RowLengths
    columns: PaddedLength
    tables: tuple[BlockTable, ...]  # for each kind of layer
    masks: tuple[Storage, ...]  # likewise; empty pages until a step has had a mask
    layers: tuple[Storage, ...]  # all that the layers need, in one list
    progress: tuple[Progress, ...]  # of each row's recurrent states


@dataclass
class Step:
    """A planned step. Run the layers with it, then give it to `CacheManager.commit`, or drop it."""

    after: State
    batches: list[StepMetadata]  # for each kind of layer
    kinds: list[int]  # of each of `after.layers`
    forms: list[Form]  # each layer's
    positions: Tensor | None = None  # of its tokens, [R or 1, S] or packed [1, T]
    # For a rotary rule that follows the length: how many tokens of its own call come after each token, in
    # the shape of `positions`. None if the step is one call for all its rows.
    following: Tensor | int | None = None

    def as_trial(self) -> "Step":
        """Makes it one that is never committed whole: see `CacheManager.accept`."""
        for batch in self.batches:
            batch.notes = []
        return self

    def last_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """`[R, count, ...]`, or all if `count` is 0. Of packed rows, any other `count` takes one."""
        cu_seqlens = self.batches[0].paging.cu_seqlens
        return hidden[:, -count:] if cu_seqlens is None or count == 0 else hidden[0, cu_seqlens[1:] - 1, None]

    def layer(self, index: int) -> Any:
        """A `LayerCache`, or tuples of them, in the form of that layer's needs."""
        return self._filled(self.forms[index])

    def first_of(self, kind: Kind | Grouped) -> LayerCache:
        """That of the first pages of this kind."""
        return self._filled([pages.kind == kind for pages in self.after.layers].index(True))

    def _filled(self, form: Form) -> Any:
        if isinstance(form, int):
            return LayerCache(self.after.layers[form], self.batches[self.kinds[form]])
        return tuple([self._filled(part) for part in form])


def _listed(needs: Needs, layers: list[Storage]) -> Form:
    if isinstance(needs, tuple):
        return tuple(_listed(part, layers) for part in needs)
    layers.append(needs)
    return len(layers) - 1


class CacheManager:
    def __init__(self, needs: Sequence[Needs], rollback: int, max_length: int | None) -> None:
        """`needs` say what each layer stores. The first pages of all hold single tokens."""
        layers: list[Storage] = []
        self.forms = [_listed(own, layers) for own in needs]
        self.layers, self.rollback = layers, checks.integer("rollback", rollback, 0)
        self.max_length = None if max_length is None else checks.integer("max_length", max_length)
        self._kinds = list(dict.fromkeys(pages.kind for pages in layers))
        self._kind_numbers = [self._kinds.index(pages.kind) for pages in layers]
        self._keep_first = max([kind.keep_first for kind in self._kinds])
        if self.max_length is not None:
            checks.integer("keep_first of a cache with a max_length", self._keep_first, 0, _MOST_FIXED_KEPT)
        self._recurrent = {pages.kind for pages in layers if isinstance(pages, StateStorage)}
        # States and groups are planned from lengths on the host.
        self._reads_lengths = bool(self._recurrent) or any(isinstance(kind, Grouped) for kind in self._kinds)
        self.has_window = any(kind.window is not None for kind in self._kinds)
        # Only layers without a window fill up.
        self.limit = self.max_length if any(kind.window is None for kind in self._kinds) else None
        self.expected: Sequence[int] = ()  # for each row, a length worth making room for at once
        self.spare = 0  # see `BlockTable`; it counts only before the first step
        # If set, all rows hold room for the same power of two above this, which doubles when one outgrows
        # it. So a graph seldom meets a new shape.
        self.level: int | None = None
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

    def has_mask(self) -> bool:
        """Whether a step has had one, so that rows of one length may be at different positions."""
        state = self.state()
        return state is not None and state.sequences.real is not None

    def nbytes(self) -> int:
        state = self.state()
        return 0 if state is None else sum(x.nbytes for p in state.masks + state.layers for x in p.tensors())

    def nbytes_for(self, tokens: int) -> int:
        """Of one row of `tokens`, judging by the tokens so far."""
        if (state := self.state()) is None:
            return 0
        layers = zip(state.layers, self._kind_numbers, strict=True)
        return sum(pages.nbytes_for(tokens, state.tables[kind]) for pages, kind in layers)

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
        share: ActiveRows | None = None,
        positions: bool = False,
    ) -> Step:
        """Changes nothing that a later step could notice.

        Args:
            tokens: Any tensor `[B, S, ...]` of the step. With `share` it is `[R, S]`, or packed `[1, T]` if
                the counts differ.
            mask: `[B, S]`, true for a real token. Not with `share`.
            rows: With `share`, how many rows the cache has.
            positions: Whether to give the tokens' positions too.
        """
        rows, count = rows or tokens.shape[0], tokens.shape[1]
        state = self.state() or self._empty(rows, tokens.device)
        before = state.sequences
        self._check_rows(before.lengths.shape[0], tokens.shape if share is None else [rows])
        if before.lengths.device != tokens.device:
            raise ValueError(f"the cache is on {before.lengths.device}, got {checks.describe(tokens)}")
        if share is not None and tokens.shape[0] == rows and list(share.rows) == list(range(rows)):
            share = None
        on_host = self.max_length is None or self._reads_lengths or not torch.compiler.is_compiling()
        before = before.with_room_to_keep(count, self._keep_first)
        after = before.advanced(count if share is None else share, mask, on_host)

        tables, fits = state.tables, None
        if after.known is not None:
            lengths = {row: after.known[row] for row in (range(rows) if share is None else share.rows)}
            self._check_room(max(lengths.values()), count)
            tables = tuple(
                [
                    table if _has_room(kind, table, lengths) else self._with_room(kind, table, after.known)
                    for kind, table in zip(self._kinds, tables, strict=True)
                ]
            )
        elif self.limit is not None:
            fits = after.lengths.max() <= self.limit
            torch._assert_async(fits, "the cache is full: it has reached its max_length")

        own = StepRows(before, after, share, tokens)
        masks = state.masks
        if after.real is not None and before.real is None:  # those of a failed step may hold its bits
            masks = tuple([bits.blank() for bits in masks])
        batches = [own.batch(kind, table, fits) for kind, table in zip(self._kinds, tables, strict=True)]
        if after.real is not None:
            real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
            for batch, bits in zip(batches, masks, strict=True):
                batch.store_mask(bits, real)
        progress = state.progress
        if self._recurrent:
            progress, spans = advanced(progress, own.extents(), self.rollback)
            for kind, batch in zip(self._kinds, batches, strict=True):
                batch.spans = spans if kind in self._recurrent else None
        state = State(after, state.columns, tables, masks, state.layers, progress)
        return Step(
            state, batches, self._kind_numbers, self.forms, own.positions(mask) if positions else None
        )

    def plan_unpadded(self, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Step]:
        """The real ones of `tokens`, `[B, S]`, and a step over those alone. It has no batches if none is.

        For layers that can take no mask. The padding still counts for `length` and `rewind`.
        """
        real = mask.tolist()
        counts = {row: sum(own) for row, own in enumerate(real) if any(own)}
        state = self.state() or self._empty(len(real), tokens.device)
        self._check_rows(len(state.progress), tokens.shape)
        tokens, step = tokens[mask], Step(state, [], [], [])
        if counts:
            tokens = tokens.view(len(counts) if len(set(counts.values())) == 1 else 1, -1)
            share = ActiveRows(list(counts), list(counts.values()))
            step = self.plan(tokens, rows=len(real), share=share, positions=True)
        step.after = step.after._replace(columns=state.columns.padded(state.sequences.read(), real))
        return tokens, step

    def grows(self, step: Step) -> bool:
        """Whether the layers will allocate storage in this step."""
        state = self.state()
        return state is None or _sizes(state) != _sizes(step.after)

    def commit(self, step: Step) -> None:
        self._held = step.after, [write for batch in step.batches for write in batch.at_commit]
        self.state()

    def reserve(self, trial: Step) -> None:
        """Keeps the pages that the layers have just written a trial to, but none of its tokens."""
        state = self.state()
        assert state is not None
        self._held = state._replace(tables=trial.after.tables), ()

    def accept(self, trial: Step, places: Mapping[int, int]) -> None:
        """Commits the next token of some rows, given its number among all tokens of the reserved trial.

        This is a decode step without the layers. Most of what they would store is in its place already.
        """
        index = trial.after.sequences.lengths.new_tensor(list(places.values()))[:, None]
        step = self.plan(index, rows=len(self.lengths()), share=ActiveRows(list(places), [1] * len(places)))
        for tried, batch in zip(trial.batches, step.batches, strict=True):
            for store, tensors in tried.notes or ():
                store(batch, *(x.flatten(0, 1)[index] for x in tensors))
        self.commit(step)

    def mark(self) -> None:
        """Lines the rows up for `length` and `rewind`, before steps that not all of them take alike."""
        if (state := self.state()) is not None:
            self._held = state._replace(columns=state.columns.marked(state.sequences.read())), ()

    def cut(self, lengths: Mapping[int, int]) -> None:
        """Shortens some rows of a cache that never had a mask. `length` and `rewind` then mean nothing.

        With a window, the caller stays within `rollback` of a row's greatest length, or empties the row.
        """
        if (state := self.state()) is None or not lengths:
            return
        if emptied := {row for row, length in lengths.items() if length == 0}:
            progress = tuple(Progress() if row in emptied else own for row, own in enumerate(state.progress))
            state = state._replace(progress=progress)
            if self.max_length is None and self.level is None:
                state = state._replace(tables=tuple(own.released(emptied) for own in state.tables))
        known = tuple(lengths.get(row, length) for row, length in enumerate(state.sequences.read()))
        self._held = state._replace(sequences=state.sequences.cut_to(known, None)), ()

    def rewind(self, n: int) -> None:
        state, length = self.state(), self.length()
        earliest = max(state.columns.peak, length) - self.rollback if state and self.has_window else 0
        most = max(0, min(length, length - earliest))
        if checks.integer("n", n, 0) > most:
            limit = f" and rollback={self.rollback}" if self.has_window else ""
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
        to_tensor, known = state.sequences.lengths.new_tensor, state.sequences.read()
        index, tables, moves = to_tensor(rows), tuple(table.selected(rows) for table in state.tables), []
        for kind, old, new in zip(self._kinds, state.tables, tables, strict=True):
            lengths = [entries_for(kind, known[row]) for row in rows]
            sources, targets = old.in_use(rows, lengths), new.in_use(range(len(rows)), lengths)
            moves.append(Moves(to_tensor(sources), to_tensor(targets), new.pages))
        layers = zip(state.layers, self._kind_numbers, strict=True)
        return State(
            state.sequences.selected(rows, lambda tensor: tensor[index]),
            state.columns.selected(known, rows),
            tables,
            tuple(bits.selected(own, index) for bits, own in zip(state.masks, moves, strict=True)),
            tuple(pages.selected(moves[kind], index) for pages, kind in layers),
            tuple(state.progress[row] for row in rows),
        )

    def _with_room(self, kind: Kind | Grouped, table: BlockTable, lengths: Sequence[int]) -> BlockTable:
        if self.level is not None:
            return table.levelled(entries_for(kind, 1 << max(self.level, *lengths).bit_length()))
        expected = self.expected if len(self.expected) == len(lengths) else [0] * len(lengths)
        return table.with_room(*[[entries_for(kind, n) for n in own] for own in (lengths, expected)])

    def _empty(self, rows: int, device: torch.device) -> State:
        kinds, size = self._kinds, page_format(self.layers[0].backend, device).size
        most = [self.max_length and entries_for(kind, self.max_length) for kind in kinds]
        kept = self._keep_first if self.max_length else min(self._keep_first, _FIRST_KEPT)
        return State(
            RowLengths.empty(rows, kept, device),
            PaddedLength(((0, (0,) * rows),)),
            tuple(
                [
                    BlockTable.empty(kind.window, self.rollback, self.spare, slots, size, rows, device)
                    for kind, slots in zip(kinds, most, strict=True)
                ]
            ),
            tuple([Storage(Kind(kind.window, 0), values_in_keys=True) for kind in kinds]),
            tuple([pages.blank() for pages in self.layers]),
            (Progress(),) * rows,
        )

    def _check_rows(self, held: int, shape: Sequence[int]) -> None:
        if shape[0] != held:
            raise ValueError(f"the cache holds batch size {held}, got {shape[0]} in {list(shape)}")

    def _check_room(self, length: int, count: int) -> None:
        if self.limit is not None and length > self.limit:
            raise ValueError(
                f"{count} more tokens would make {length}, past the cache's max_length {self.limit}"
            )


def _has_room(kind: Kind | Grouped, table: BlockTable, lengths: Mapping[int, int]) -> bool:
    return all(table.has_room(row, entries_for(kind, length)) for row, length in lengths.items())


def _sizes(state: State) -> list[int]:
    return [state.sequences.kept.shape[1], *[table.pages for table in state.tables]]
