"""One step, as the storages of one retention see it: where its tokens go, and what they can see."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from layers import backends
from layers._support.torch_state import abandon_recording
from layers.backends.common.page_format import readable_by
from layers.backends.ops import History, Kept, Keys, Paging, Places, SplitLatents, StoreCall
from layers.backends.ops.attention import span_of
from layers.backends.vendor.block_tables import OwnPaging
from layers.cache.block_table import BlockTable
from layers.cache.storage import Storage

# A write that waits until a draft token is accepted: a function of that later step, and its tensors.
Deferred = tuple[Callable[..., object], tuple[Tensor, ...]]


class _RecordedPaging(OwnPaging):
    def read(self, tokens: int) -> tuple[list[int], list[int]]:
        abandon_recording()  # a replay would not act on other lengths
        return super().read(tokens)


@dataclass
class StepMetadata:
    """Nothing that it writes before the commit is a slot that the cache's present state needs.

    A chunk that would overwrite such slots of a ring is `staged`: it goes to a copy of the tokens in
    reach, and its tail reaches the ring through `at_commit`.
    """

    table: BlockTable
    all_lengths: Sequence[int] | None  # of every row of the cache after the step, if the host knows them
    paging: Paging  # of the R rows in the step, as they are after it
    tokens: int  # along the second axis. For groups, this and the paging count entries
    rows: Tensor | None  # [R], if these are not all rows in order
    fits: Tensor | None = None  # in a graph, where the writes may run before the check of max_length
    staged: bool = False
    kept_positions: Tensor | None = None  # [R, K]
    adds_kept: bool = False
    stored_mask: Tensor | None = None  # [pages, page_size]
    mask: Tensor | None = None  # of the keys that `append` gives: the same, unless the step is staged
    spans: Tensor | None = None  # of a `DeltaRuleCall`, if there are recurrent states
    at_commit: tuple[Callable[[], object], ...] = ()
    deferred: list[Deferred] | None = None  # of a step that verifies, in the order of the layers
    _places: Places | None = None

    def tensors(self) -> list[Tensor]:
        """List all that differs between two steps of one shape."""
        paging = self.paging
        own = paging.table, paging.lengths, paging.cu_seqlens, self.rows, self.kept_positions, self.spans
        return [x for x in own if x is not None]

    def own_tensors(self) -> None:
        """Copy `tensors()`, which it shares with the cache, so that a replay may overwrite them."""
        paging = self.paging
        cu_seqlens, self.rows, self.kept_positions, self.spans = (
            x if x is None else x.clone()
            for x in (paging.cu_seqlens, self.rows, self.kept_positions, self.spans)
        )
        self.paging = _RecordedPaging(
            paging.table.clone(), paging.page_size, paging.lengths.clone(), cu_seqlens
        )
        self._places = None

    def places(self) -> Places:
        """Return each token's row and position. All layers of a step share the answer."""
        if self._places is None:
            self._places = Places.of(self.paging, self.tokens)
        return self._places

    def store_mask(self, bits: Storage, real: Tensor) -> None:
        """Store which of the step's tokens are `real`. Those before the first mask all were."""
        new, fresh = real[:, :, None, None], len(bits.stored) == 0
        bits.admit(new, new, self.table, self.all_lengths)
        if fresh:
            bits.stored[0].fill_(True)
        self.mask = self._write(bits.keys(None, self.paging), new, None, "reference").key[..., 0, 0]
        self.stored_mask = bits.stored[0][..., 0, 0]

    def append(self, storage: Storage, key: Tensor, value: Tensor, backend: str | None) -> Keys:
        """Store the step's keys and values, and return all that its queries can see."""
        self._check_planned(key)
        storage.admit(key, value, self.table, self.all_lengths)
        if self.staged:
            self.defer(lambda later, *own: later.append(storage, *own, backend), key, value)
        kept = None
        if self.kept_positions is not None:
            held = storage.kept_for(self.kept_positions.shape[1])
            if self.adds_kept:
                self._keep(held, (key, value), self.kept_positions)
            kept = Kept(*storage.pair(held), self.kept_positions, self.rows)
        keys = storage.keys(self.stored_mask, self.paging, kept)
        return readable_by(
            backend, self._write(keys, key, None if storage.values_in_keys else value, backend)
        )

    def remember(self, storage: Storage, recent: Tensor) -> History:
        """Store `[B, S, C]` in a ring, and return it beside the earlier tokens that the ring holds."""
        self._check_planned(recent)
        new = recent[:, :, None]
        storage.admit(new, new, self.table, self.all_lengths)
        keys = storage.keys(None, self.paging)
        if self.staged:
            self.defer(lambda later, own: later.remember(storage, own), recent)
            self.at_commit += (partial(backends.run, self._tail(keys, new, None), storage.backend),)
        else:
            backends.run(StoreCall(new, None, keys, self.fits), storage.backend)
        return History(recent, keys.key, self.paging)

    def defer(self, store: Callable[..., object], *tensors: Tensor) -> None:
        """In a step that verifies, have each accepted token run `store(its step, *its part of tensors)`."""
        if self.deferred is not None:
            self.deferred.append((store, tuple([x.clone() for x in tensors])))

    def _check_planned(self, x: Tensor) -> None:
        """A hook may have changed the tokens, and the kernels trust the paging to describe them."""
        planned = self.paging.lengths.shape[0] if self.paging.cu_seqlens is None else 1, self.tokens
        if x.shape[:2] != planned:
            raise ValueError(f"the step was planned for {list(planned)} tokens, got {list(x.shape)}")

    def _write(self, keys: Keys, key: Tensor, value: Tensor | None, backend: str | None) -> Keys:
        if self.staged:
            self.at_commit += (partial(backends.run, self._tail(keys, key, value), backend),)
            window, tokens = self.table.window or 1, key.shape[1]
            keys = keys.last(span_of(self.paging, tokens, window, tokens + window - 1))
            mask = keys.mask if self.mask is None else self.mask
            keys = keys._replace(
                mask=mask, value=keys.key[..., : keys.value.shape[3]] if value is None else keys.value
            )
        backends.run(self._store_call(keys, key, value), backend)
        return keys

    def _tail(self, keys: Keys, key: Tensor, value: Tensor | None) -> StoreCall:
        """Copy as many of each row's last tokens as its ring holds."""
        paging, ring = self.paging, self.paging.slots
        if paging.cu_seqlens is None:
            tail = [x if x is None else x[:, -ring:].clone() for x in (key, value)]
        else:
            counts = paging.read(0)[1]
            ends, counts = list(accumulate(counts)), [min(count, ring) for count in counts]
            tokens = [i for end, count in zip(ends, counts, strict=True) for i in range(end - count, end)]
            tail = [x if x is None else x[:, tokens] for x in (key, value)]
            cu_seqlens = paging.cu_seqlens.new_tensor([0, *accumulate(counts)])
            paging = Paging(paging.table, paging.page_size, paging.lengths, cu_seqlens)
        return self._store_call(type(keys)(*keys[:3], paging), *tail)  # type: ignore[arg-type]

    def _store_call(self, keys: Keys, key: Tensor, value: Tensor | None) -> StoreCall:
        if isinstance(keys, SplitLatents):  # to an operator, the parts are like any keys and values
            value, key = key.split([keys.value.shape[3], keys.key.shape[3]], dim=3)
            keys = Keys(*keys)
        return StoreCall(key, value, keys, self.fits)

    def _keep(self, kept: tuple[Tensor, ...], new: tuple[Tensor, Tensor], positions: Tensor) -> None:
        """Copy the step's tokens that are at `positions` into `kept`."""
        cu_seqlens, tokens = self.paging.cu_seqlens, new[0].shape[1]
        behind_end = self.paging.lengths[:, None] - positions
        if cu_seqlens is None:
            rows = torch.arange(positions.shape[0], device=positions.device)[:, None]
            found, places = behind_end <= tokens, tokens - behind_end
        else:
            rows = cu_seqlens.new_zeros(())
            found, places = behind_end <= cu_seqlens.diff()[:, None], cu_seqlens[1:, None] - behind_end
        found = (found & (behind_end > 0))[:, :, None, None]
        for held, x in zip(kept, new, strict=False):
            picked = x[rows, places.clamp(0, tokens - 1)].to(held.dtype)
            if self.rows is None:
                held.copy_(picked.where(found, held))
            else:
                held[self.rows] = picked.where(found, held[self.rows])
