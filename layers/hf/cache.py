"""Cache layers that append in place, where transformers' own copy the whole history at every step.

Their `keys` and `values` stay ordinary tensors in token order, so all that transformers does to a cache
(cropping, reordering, copying, offloading) works as before, and so does an unpatched model.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from layers.backends.calls import needs_gradient

_LEAST_SPARE = 64  # tokens


class _Tape:
    """A buffer `[B, N, capacity, D]` with room after the tokens written so far."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None
        self.end = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Tape, ()

    def extend(self, held: Tensor, new: Tensor) -> Tensor:
        """`cat((held, new))` along the tokens. `held` is not copied if it is the end of this tape."""
        if held.dim() != 4:  # transformers' placeholder for no tokens
            return new
        alike = held.dtype == new.dtype and held.shape[:2] == new.shape[:2]
        if needs_gradient(held, new) or not alike or torch.compiler.is_compiling():
            self.buffer = None
            return torch.cat((held, new), dim=2)
        count, added = held.shape[2], new.shape[2]
        if self.buffer is None or self.end + added > self.buffer.shape[2] or not self._ends_with(held):
            total = count + added
            with torch.inference_mode(False):
                self.buffer = new.new_empty(
                    *new.shape[:2], total + max(_LEAST_SPARE, total // 8), new.shape[3]
                )
            self.buffer[:, :, :count] = held
            self.end = count
        # Through `.data`: autograd may have saved the earlier tokens, and those do not change.
        self.buffer.data[:, :, self.end : self.end + added] = new
        self.end += added
        return self.buffer[:, :, self.end - count - added : self.end]

    def _ends_with(self, held: Tensor) -> bool:
        assert self.buffer is not None
        tail = self.buffer[:, :, max(0, self.end - held.shape[2]) : self.end]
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
        if not self.record_past and keys.shape[2] > behind:
            self.keys, self.values = (x[:, :, x.shape[2] - behind :] for x in (keys, values))
        return keys[:, :, -(behind + added) :], values[:, :, -(behind + added) :]


_REPLACEMENTS: dict[type, type[InPlaceLayer]] = {
    DynamicLayer: InPlaceLayer,
    DynamicSlidingWindowLayer: InPlaceWindowLayer,
}


def adopt_cache_layer(attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A pre-hook for an attention module. Any other kind of cache layer works as it is."""
    cache: Any = kwargs.get("cache", kwargs.get("past_key_values"))
    layers, index = getattr(cache, "layers", []), attention.layer_idx
    if index < len(layers) and type(layers[index]) in _REPLACEMENTS and not cache.offloading:
        kind = _REPLACEMENTS[type(layers[index])]
        layer = kind.__new__(kind)
        vars(layer).update(vars(layers[index]), tapes=(_Tape(), _Tape()))
        layers[index] = layer
