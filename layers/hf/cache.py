"""These cache layers append in place, where transformers' own copy the whole history at every step.

Whoever reads their `keys` and `values` gets what transformers' own layers hold: contiguous tensors in token
order, which share no memory with those of another step. So all that is done to a cache (cropping, reordering,
editing, saving) works as before, and so does an unpatched model. After such a read, in a graph, or with
gradients, a step copies as transformers' does.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from layers._support.torch_state import needs_gradient, outside_inference_mode
from layers.hf.classes import swap_class

_LEAST_SPARE = 64  # tokens


class _TokenBuffer:
    """This holds a layer's keys or values. Until they are read, their buffer has room to grow."""

    def __init__(self, held: Tensor | None) -> None:
        self.held: Any = held  # [B, N, S, D]
        self.buffer: Tensor | None = None  # [B, N, capacity, D], in which `held` ends at `end`
        self.end = 0
        self.was_used = False  # by anyone else, since the last step

    def read(self) -> Tensor | None:
        self.write(
            self.held if self.buffer is None else self.held.clone(memory_format=torch.contiguous_format)
        )
        return self.held

    def write(self, held: Tensor | None) -> None:
        self.held, self.buffer, self.was_used = held, None, True

    def extend(self, new: Tensor) -> Tensor:
        """Append `new`, `[B, N, S, D]`, and return all tokens so far."""
        held, buffer, was_used, self.was_used = self.held, self.buffer, self.was_used, False
        old, shape = held.shape, new.shape
        alike = len(old) == 4 and held.dtype == new.dtype and old[0] == shape[0] and old[1] == shape[1]
        # One who has looked is likely to look again, and then a buffer would cost a second copy.
        if was_used or torch.compiler.is_compiling() or not alike or needs_gradient(held, new):
            self.held, self.buffer = torch.cat((held, new), dim=-2), None
            return self.held
        count, added = old[2], shape[2]
        if buffer is None or self.end + added > buffer.shape[2]:
            total = count + added
            with outside_inference_mode():
                buffer = new.new_empty(*shape[:2], total + max(_LEAST_SPARE, total // 8), shape[3])
            buffer[:, :, :count] = held
            self.buffer, self.end = buffer, count
        # Unseen by autograd, which may have saved the earlier tokens: those do not change.
        buffer.data.narrow(2, self.end, added).copy_(new)
        self.end += added
        self.held = buffer.narrow(2, self.end - count - added, count + added)
        return self.held


def _buffered(index: int) -> Any:
    return property(lambda layer: layer.buffers[index].read(), lambda layer, x: layer.buffers[index].write(x))


class InPlaceLayer(DynamicLayer):
    buffers: tuple[_TokenBuffer, _TokenBuffer]
    keys, values = _buffered(0), _buffered(1)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self.buffers[0].extend(key_states), self.buffers[1].extend(value_states)

    def get_seq_length(self) -> int:
        keys = self.buffers[0].held
        return keys.shape[-2] if self.is_initialized and keys.numel() else 0

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copy or save the layer as transformers' own class."""
        members = {name: x for name, x in vars(self).items() if name != "buffers"}
        return (
            object.__new__,
            (type(self).__bases__[-1],),
            members | {"keys": self.keys, "values": self.values},
        )


class InPlaceWindowLayer(InPlaceLayer, DynamicSlidingWindowLayer):
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        added, behind = key_states.shape[2], self.sliding_window - 1
        self.cumulative_length += added
        # transformers 5.5 has no `record_past`.
        if not getattr(self, "record_past", False) and keys.shape[2] > behind:
            for tokens in self.buffers:
                tokens.held = tokens.held[:, :, keys.shape[2] - behind :]
        return keys[:, :, -(behind + added) :], values[:, :, -(behind + added) :]

    def get_seq_length(self) -> int:
        return self.cumulative_length


_REPLACEMENTS: dict[type, type[InPlaceLayer]] = {
    DynamicLayer: InPlaceLayer,
    DynamicSlidingWindowLayer: InPlaceWindowLayer,
}


def adopt_cache_layers(attention: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Make plain cache layers append in place. This is a pre-hook of the first attention module."""
    if torch.compiler.is_compiling():
        return
    for cache in (*kwargs.values(), *args):  # models pass it under several names, and by position
        if isinstance(cache, Cache) and not getattr(cache, "offloading", True):
            for layer in cache.layers:
                if (cls := _REPLACEMENTS.get(type(layer))) is not None:
                    members = vars(layer)
                    members["buffers"] = (
                        _TokenBuffer(members.pop("keys")),
                        _TokenBuffer(members.pop("values")),
                    )
                    swap_class(layer, cls)
