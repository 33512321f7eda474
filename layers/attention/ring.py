"""The storage behind a cache: token j lives in slot `j % slots`, so nothing moves as the window slides."""

import contextlib
import copy
from collections.abc import Callable

import torch
from torch import Tensor

from layers import backends
from layers.attention.kept import record_kept
from layers.backends.calls import Kept, Keys, Store
from layers.tracing import readable


def _lasting() -> contextlib.AbstractContextManager[object]:
    """Tensors made in inference mode could never be written to outside it."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)


def writing() -> contextlib.AbstractContextManager[object]:
    """A compiled step may have made its tensors in inference mode all the same."""
    done = torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
    return contextlib.nullcontext() if done else torch.inference_mode()


class _Generation:
    """Tells one storage from any other that comes to have its address."""


class Ring:
    """Keys and values `[B, slots, Nkv, D]`, stored head by head so that a decode step reads in long runs.

    A `fixed` ring also counts its tokens in a tensor, which a compiled step advances in place of `length`.
    """

    def __init__(
        self,
        key: Tensor,
        value: Tensor,
        slots: int,
        keep_first: int,
        *,
        fixed: bool,
        wraps: bool,
        values_in_keys: bool,
    ) -> None:
        """An empty ring for tokens like `key` and `value`."""
        self.wraps, self.values_in_keys = wraps, values_in_keys
        self.mask: Tensor | None = None
        self.kept: Kept | None = None
        self.kept_all = False
        self._length: int | None = 0  # None while only the counter knows it
        with _lasting():
            self.counter = key.new_zeros((), dtype=torch.long) if fixed else None
            self._adopt(*self._allocate(key, value, slots))
            if keep_first:
                nowhere = key.new_full((key.shape[0], keep_first), -1, dtype=torch.long)
                keys, values = (x.new_zeros(x.shape[0], keep_first, *x.shape[2:]) for x in (key, value))
                self.kept = Kept(keys, values, nowhere)

    def _allocate(self, key: Tensor, value: Tensor, slots: int) -> tuple[Tensor, Tensor]:
        def storage(like: Tensor) -> Tensor:
            batch, _, heads, size = like.shape
            strides = heads * slots * size, size, slots * size, 1
            tensor = like.new_empty_strided((batch, slots, heads, size), strides)
            # A compiled step may multiply every slot. Otherwise untouched pages cost nothing.
            return tensor if self.counter is None else tensor.zero_()

        keys = storage(key)
        return keys, keys[..., : value.shape[3]] if self.values_in_keys else storage(value)

    def _adopt(self, key: Tensor, value: Tensor) -> None:
        self.key, self.value = key, value
        self.slots: int = key.shape[1]
        self.generation = _Generation()

    @property
    def length(self) -> int:
        if self._length is None:
            assert self.counter is not None
            self._length = int(self.counter)
        return self._length

    def end(self) -> int | Tensor:
        """The length in the form that the current step should compute with."""
        if self.counter is not None and torch.compiler.is_compiling():
            return self.counter.clone()
        return self.length

    def set_length(self, length: int | Tensor) -> None:
        if self.counter is not None:
            self.counter.fill_(length)
        self._length = None if isinstance(length, Tensor) else length

    def tensors(self) -> list[Tensor]:
        values = None if self.values_in_keys else self.value
        return [x for x in (self.key, values, self.mask, *(self.kept or ())) if x is not None]

    def grow(self, slots: int) -> None:
        """Only before the ring has wrapped."""
        length = self.length
        with _lasting():
            key, value = self._allocate(self.key, self.value, slots)
            key[:, :length], value[:, :length] = self.key[:, :length], self.value[:, :length]
            if self.mask is not None:
                self.mask = torch.nn.functional.pad(self.mask, (0, slots - self.mask.shape[1]), value=True)
        self._adopt(key, value)

    def append(self, key: Tensor, value: Tensor, mask: Tensor | None, backend: str | None) -> None:
        with writing():
            self._append(key, value, mask, backend)

    def _append(self, key: Tensor, value: Tensor, mask: Tensor | None, backend: str | None) -> None:
        start, tokens, slots = self.end(), key.shape[1], self.slots
        end = start + tokens
        if self.kept is not None and (isinstance(start, Tensor) or not self.kept_all):
            record_kept(self.kept, key, value, mask, start)
            if readable(self.kept.positions):
                self.kept_all = bool(self.kept.positions.min() >= 0)
        if tokens > slots:
            key, value, mask = key[:, -slots:], value[:, -slots:], None if mask is None else mask[:, -slots:]
            start, tokens = end - slots, slots
        if mask is not None:
            key, value = Keys(key, value, mask, tokens).cleaned()[:2]
            if self.mask is None:
                with _lasting():
                    self.mask = mask.new_ones(key.shape[0], slots)
        if isinstance(end, Tensor) and not self.wraps:
            # A compiler may run the writes before the overflow check, so they must then change nothing.
            fits, places = end <= slots, self.slots_of(start, tokens)
            key, value = key.where(fits, self.key[:, places]), value.where(fits, self.value[:, places])
            if self.mask is not None:
                mask = torch.where(fits, True if mask is None else mask, self.mask[:, places])
            end = end.where(fits, start)
        # Slots that were never used, or were rewound, are marked real already.
        if self.mask is not None and (mask is not None or isinstance(end, Tensor) or end > slots):
            self.mask[:, self.slots_of(start, tokens)] = True if mask is None else mask
        backends.run(Store(key, None if self.values_in_keys else value, self.key, self.value, start), backend)
        self.set_length(end)

    def slots_of(self, start: int | Tensor, tokens: int) -> Tensor:
        return (start + torch.arange(tokens, device=self.key.device)) % self.slots

    def view(self) -> Keys:
        return Keys(self.key, self.value, self.mask, self.end(), self.kept, True)

    def history(self, most: int) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        """Copies of key, value and mask for the last `most` tokens in order, after the older kept ones.

        Kept tokens are among these only when `most` full slots follow, so they stay out of the window.
        """
        end = self.end()
        tokens = most if isinstance(end, Tensor) else min(most, end)
        start = end - tokens
        slots = self.slots_of(start, tokens)
        mask = None if self.mask is None else self.mask[:, slots]
        if isinstance(start, Tensor):
            begun = (start + torch.arange(tokens, device=slots.device) >= 0).expand(self.key.shape[0], -1)
            mask = begun if mask is None else mask & begun
        recent = self.key[:, slots], self.value[:, slots], mask
        if self.kept is None:
            return [recent]
        key, value, positions = self.kept
        return [(key, value, (positions >= 0) & (positions < start)), recent]

    def truncate(self, length: int) -> None:
        slots = self.slots_of(length, min(self.length - length, self.slots))
        self.key[:, slots] = self.value[:, slots] = 0
        if self.mask is not None:
            self.mask[:, slots] = True
        if self.kept is not None:
            dropped = self.kept.positions >= length
            self.kept.positions.masked_fill_(dropped, -1)
            self.kept.value.masked_fill_(dropped[:, :, None, None], 0)
            self.kept_all = False
        self.set_length(length)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Ring":
        """A ring of `function(tensor)` for each tensor that has a batch axis."""
        other = copy.copy(self)
        with _lasting():
            key = function(self.key.transpose(1, 2)).transpose(1, 2)
            if self.values_in_keys:
                other._adopt(key, key[..., : self.value.shape[3]])
            else:
                other._adopt(key, function(self.value.transpose(1, 2)).transpose(1, 2))
            other.mask = None if self.mask is None else function(self.mask)
            other.kept = None if self.kept is None else Kept(*map(function, self.kept))
            other.counter = None if self.counter is None else self.counter.clone()
        return other
