"""The key/value cache of one attention layer: what it admits, how far it grows and how far it rewinds."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from layers import checks
from layers.attention.ring import Ring, writing
from layers.backends.calls import Keys

BLOCK = 16  # a window's storage is rounded up to this many tokens
_FIRST_SLOTS = 256  # without a window
_FIRST_WINDOW_SLOTS = 8192  # a larger window is grown into, since it may never fill


class KVCache:
    """Made by `SlidingWindowAttention.new_cache`, allocated by its first call and written in place.

    The underscored methods are for the attention layers of this package.
    """

    def __init__(
        self,
        window: int | None,
        keep_first: int,
        rollback: int,
        max_length: int | None,
        values_in_keys: bool = False,
    ) -> None:
        self._window, self._keep_first, self._values_in_keys = window, keep_first, values_in_keys
        self._rollback = checks.integer("rollback", rollback, 0)
        self._max_length = None if max_length is None else checks.integer("max_length", max_length)
        self._most_slots = self._max_length if window is None else -(-(window + rollback) // BLOCK) * BLOCK
        self._ring: Ring | None = None
        self._expected = 0  # a length worth making room for at once
        self._peak = 0  # the greatest length before the latest rewind

    @property
    def length(self) -> int:
        """Tokens fed so far, masked ones included."""
        return 0 if self._ring is None else self._ring.length

    @property
    def nbytes(self) -> int:
        """Bytes of storage, used or not."""
        return 0 if self._ring is None else sum(tensor.nbytes for tensor in self._ring.tensors())

    def rewind(self, n: int) -> None:
        """Forgets the last `n` tokens: with a window, to at most `rollback` before the greatest length."""
        self._check_rewind(n)
        self._truncate(self.length - n)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Reorders, repeats or drops batch rows, in place: row i becomes the old row `rows[i]`."""
        index = torch.as_tensor(rows)
        if index.dim() != 1 or len(index) == 0:
            raise ValueError(f"rows must be a list of at least one row number, got shape {list(index.shape)}")
        checks.integer_tensor("rows", index)
        if self._ring is None:
            raise ValueError("the cache has no rows to select before its first call")
        batch = self._ring.key.shape[0]
        if not 0 <= index.min() <= index.max() < batch:
            raise ValueError(f"rows must be from 0 to {batch - 1}, got {index.tolist()}")
        index = index.to(self._ring.key.device, torch.long)
        if len(index) == batch and self._max_length is not None:
            with writing():
                for tensor in self._ring.tensors():  # a captured graph holds these addresses
                    tensor.copy_(tensor[index])
        else:
            self._ring = self._ring.mapped(lambda tensor: tensor.index_select(0, index))

    def clone(self) -> Self:
        """An independent copy, to continue one prefix in several ways."""
        other = copy.copy(self)
        other._ring = None if self._ring is None else self._ring.mapped(torch.clone)
        return other

    def __repr__(self) -> str:
        return f"KVCache(length={self.length}, window={self._window}, nbytes={self.nbytes})"

    def _nbytes_for(self, tokens: int) -> int:
        """How much of the storage would be in use after `tokens`, judging by the tokens so far."""
        if self._ring is None:
            return 0
        slots = self._ring.slots + self._keep_first
        return self.nbytes // slots * min(tokens, (self._most_slots or tokens) + self._keep_first)

    def _steady_storage(self) -> tuple[object, ...] | None:
        """Where the tokens lie, if storing one more would take nothing but a write of its key and value."""
        ring = self._ring
        if ring is None or ring.counter is not None or (ring.kept is not None and not ring.kept_all):
            return None
        slots = ring.slots
        if ring.length >= slots and (slots != self._most_slots or ring.mask is not None):
            return None
        return ring.generation, ring.mask is None

    def _count_replayed_token(self) -> None:
        assert self._ring is not None
        self._ring.set_length(self._ring.length + 1)

    def _check_rewind(self, n: int) -> None:
        length = self.length
        earliest = 0 if self._window is None else max(self._peak, length) - self._rollback
        most = max(0, min(length, length - earliest))
        if checks.integer("n", n, 0) > most:
            limit = "" if self._window is None else f" and rollback={self._rollback}"
            raise ValueError(f"cannot rewind {n} tokens: at most {most} with length {length}{limit}")

    def _truncate(self, length: int) -> None:
        if self._ring is not None and length < self.length:
            self._peak = max(self._peak, self.length)
            with writing():
                self._ring.truncate(length)

    def _still_holds(self, length: int) -> bool:
        """Whether nothing that a query at `length` would see has been overwritten."""
        if self._window is None or self._most_slots is None:
            return True
        return max(self._peak, self.length) - self._most_slots <= max(0, length - self._window + 1)

    def _check_room(self, tokens: int) -> None:
        if self._window is not None or self._max_length is None:
            return
        end = tokens if self._ring is None else self._ring.end() + tokens
        if isinstance(end, Tensor):
            torch._assert_async(end <= self._max_length, "the cache is full: it has reached its max_length")
        elif end > self._max_length:
            raise ValueError(
                f"{tokens} more tokens would make {end}, past the cache's max_length {self._max_length}"
            )

    def _admit(self, key: Tensor, value: Tensor, window: int | None, keep_first: int) -> Ring:
        """Checks that these tokens may be appended, and returns a ring with room for them."""
        if window != self._window or keep_first != self._keep_first:
            raise ValueError(
                f"the cache was made for window={self._window} and keep_first={self._keep_first}, "
                f"but this layer has window={window} and keep_first={keep_first}"
            )
        ring, (batch, tokens, heads, size) = self._ring, key.shape
        self._check_room(tokens)
        fixed = self._max_length is not None
        if ring is None:
            slots = self._slots_for(tokens)
            ring = self._ring = Ring(
                key,
                value,
                slots,
                keep_first,
                fixed=fixed,
                wraps=window is not None,
                values_in_keys=self._values_in_keys,
            )
            return ring
        held, value_size = ring.key, ring.value.shape[3]
        held_batch, slots, held_heads, held_size = held.shape
        layout = held_batch, held_heads, held_size, value_size, held.dtype, held.device
        if layout != (batch, heads, size, value.shape[3], key.dtype, key.device):
            raise ValueError(
                "the cache holds batch size {}, {} KV heads of {} with values of {}, in {} on {}; ".format(
                    *layout
                )
                + f"got key {checks.describe(key)} and values of {value.shape[3]}"
            )
        if slots != self._most_slots and ring.length + tokens > slots:
            ring.grow(self._slots_for(ring.length + tokens))
        return ring

    def _slots_for(self, tokens: int) -> int:
        roomy = max(self._expected, tokens + tokens // 2)
        if self._most_slots is None:
            return max(_FIRST_SLOTS, roomy)
        if self._max_length is not None:
            return self._most_slots
        return min(self._most_slots, max(_FIRST_WINDOW_SLOTS, roomy))

    def _can_write_first(self, ring: Ring, tokens: int) -> bool:
        """Whether appending leaves in place all that the first of the new tokens sees."""
        slots = ring.slots
        if self._window is None or tokens <= slots - self._window + 1:
            return True
        end = ring.end()
        return not isinstance(end, Tensor) and end + tokens <= slots

    def _joined(self, ring: Ring, key: Tensor, value: Tensor, mask: Tensor | None) -> Keys:
        """The history that new tokens can see, then those tokens, as if there were no cache."""
        end = ring.end()
        if not isinstance(end, Tensor) and end == 0:
            return Keys(key, value, mask, key.shape[1])
        parts = [
            *ring.history(ring.slots if self._window is None else self._window - 1),
            (key, value, mask),
        ]
        key, value = (
            torch.cat([part[0] for part in parts], dim=1),
            torch.cat([part[1] for part in parts], dim=1),
        )
        if any(part[2] is not None for part in parts):
            masks = [k.new_ones(k.shape[:2], dtype=torch.bool) if m is None else m for k, _, m in parts]
            mask = torch.cat(masks, dim=1)
        return Keys(key, value, mask, key.shape[1])
