"""Cache layers that append in place, where transformers' own copy the whole history at every step.

Their `keys` and `values` stay ordinary tensors in token order, so all that transformers does to a cache
(cropping, reordering, copying, offloading) works as before, and so does an unpatched model. In a graph, or
with gradients, they copy as transformers' do.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from layers.tracing import needs_gradient, outside_inference_mode

_LEAST_SPARE = 64  # tokens


class _Tape:
    """A buffer `[B, N, capacity, D]` with room after the tokens written so far."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None
        self.writable: Tensor | None = None  # the same memory, but unseen by autograd
        self.last: Tensor | None = None  # what `extend` gave last, which ends at `end`
        self.end = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Tape, ()

    def extend(self, held: Tensor, new: Tensor) -> Tensor:
        """`cat((held, new))` along the tokens. `held` is not copied if it is the end of this tape."""
        old, shape = held.shape, new.shape
        if len(old) == 1:  # transformers' placeholder for no tokens
            return new
        alike = len(old) == 4 and held.dtype == new.dtype and old[0] == shape[0] and old[1] == shape[1]
        if torch.compiler.is_compiling() or not alike or needs_gradient(held, new):
            self.buffer = self.writable = self.last = None
            return torch.cat((held, new), dim=-2)
        count, added, buffer = old[2], shape[2], self.buffer
        if buffer is None or self.end + added > buffer.shape[2] or not self._ends_with(held, buffer):
            total = count + added
            with outside_inference_mode():
                buffer = new.new_empty(*shape[:2], total + max(_LEAST_SPARE, total // 8), shape[3])
                # Autograd may have saved the earlier tokens, and those do not change.
                self.buffer, self.writable, self.end = buffer, buffer.data, count
            buffer[:, :, :count] = held
        assert self.writable is not None
        self.writable.narrow(2, self.end, added).copy_(new)
        self.end += added
        self.last = buffer.narrow(2, self.end - count - added, count + added)
        return self.last

    def _ends_with(self, held: Tensor, buffer: Tensor) -> bool:
        if held is self.last:
            return True
        tail = buffer[:, :, max(0, self.end - held.shape[2]) : self.end]
        return (held.data_ptr(), held.shape, held.stride()) == (tail.data_ptr(), tail.shape, tail.stride())


class InPlaceLayer(DynamicLayer):
    tapes: tuple[_Tape, _Tape]
    keys: Any
    values: Any

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.keys = self.tapes[0].extend(self.keys, key_states)
        self.values = self.tapes[1].extend(self.values, value_states)
        return self.keys, self.values


class InPlaceWindowLayer(InPlaceLayer, DynamicSlidingWindowLayer):
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        added, behind = key_states.shape[2], self.sliding_window - 1
        self.cumulative_length += added
        # Older releases of transformers cannot record.
        if not getattr(self, "record_past", False) and keys.shape[2] > behind:
            self.keys, self.values = (x[:, :, x.shape[2] - behind :] for x in (keys, values))
        return keys[:, :, -(behind + added) :], values[:, :, -(behind + added) :]


_REPLACEMENTS: dict[type, type[InPlaceLayer]] = {
    DynamicLayer: InPlaceLayer,
    DynamicSlidingWindowLayer: InPlaceWindowLayer,
}


def adopt_cache_layers(attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A pre-hook for a model's first attention module. Any other kind of cache layer works as it is."""
    if torch.compiler.is_compiling():
        return
    for cache in (*kwargs.values(), *args):  # models pass it under several names, and by position
        if isinstance(cache, Cache) and not getattr(cache, "offloading", True):
            for index, old in enumerate(cache.layers):
                if (kind := _REPLACEMENTS.get(type(old))) is not None:
                    layer = cache.layers[index] = kind.__new__(kind)
                    vars(layer).update(vars(old), tapes=(_Tape(), _Tape()))
