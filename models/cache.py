"""The caches of all layers of a decoder, kept in step."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from layers import KVCache
from models.replay import Replayer


class DecoderCache:
    """The members of `KVCache`, over all layers. Made by a model's `new_cache`."""

    def __init__(self, layers: list[KVCache]) -> None:
        self._layers = layers
        self._padding: Tensor | None = None  # [B]: masked tokens so far, which take no position
        self._broken = False
        self._replayer = Replayer()

    @property
    def length(self) -> int:
        """Tokens fed so far, masked ones included."""
        return self._layers[0].length

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self._layers)

    def rewind(self, n: int) -> None:
        """Forgets the last `n` tokens in every layer, or in none if one of them cannot."""
        for layer in self._layers:
            layer._check_rewind(n)
        ring = self._layers[0]._ring
        if self._padding is not None and ring is not None and ring.mask is not None:
            self._padding = self._padding - (~ring.mask[:, ring.slots_of(self.length - n, n)]).sum(dim=1)
        for layer in self._layers:
            layer.rewind(n)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Reorders, repeats or drops batch rows, in place."""
        for layer in self._layers:
            layer.select(rows)
        if self._padding is not None:
            self._padding = self._padding[torch.as_tensor(rows).to(self._padding.device, torch.long)]

    def clone(self) -> Self:
        other = copy.copy(self)
        other._layers, other._replayer = [layer.clone() for layer in self._layers], Replayer()
        return other

    def __repr__(self) -> str:
        return f"DecoderCache(length={self.length}, layers={len(self._layers)}, nbytes={self.nbytes})"

    def _check_step(self, batch: int, tokens: int, layer_count: int) -> None:
        """Refuses a step before any layer has stored a part of it."""
        if self._broken:
            raise ValueError("this cache was left incomplete by a step that failed midway; start a new one")
        if len(self._layers) != layer_count:
            raise ValueError(f"the cache has {len(self._layers)} layers, but the model has {layer_count}")
        ring = self._layers[0]._ring
        if ring is not None and ring.key.shape[0] != batch:
            raise ValueError(f"the cache holds batch size {ring.key.shape[0]}, got {batch}")
        # Only layers without a window fill up, and they all do so together.
        next((layer for layer in self._layers if layer._window is None), self._layers[0])._check_room(tokens)

    def _expect(self, tokens: int) -> None:
        """Lets the layers allocate once for this many more tokens, rather than grow step by step."""
        for layer in self._layers:
            layer._expected = layer.length + tokens

    def _next_position(self) -> int | Tensor:
        ring = self._layers[0]._ring
        end = 0 if ring is None else ring.end()
        return end if self._padding is None else (end - self._padding)[:, None]

    def _finish(self, mask: Tensor | None) -> None:
        if mask is not None:
            padding = (~mask).sum(dim=1)
            self._padding = padding if self._padding is None else self._padding + padding

    def _abandon(self, length: int) -> None:
        """Takes back the part of a failed step that some layers have stored."""
        for layer in self._layers:
            if length == 0:
                layer._ring, layer._peak = None, 0
            elif layer._still_holds(length):
                layer._truncate(length)
            else:
                self._broken = True
        if length == 0:
            self._padding = None
