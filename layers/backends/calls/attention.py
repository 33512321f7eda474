"""The calls that attend to keys and store them."""

from typing import NamedTuple

import torch
from torch import Tensor

from layers.tracing import needs_gradient


class Kept(NamedTuple):
    """The first real tokens of each sequence, which stay visible outside the window."""

    key: Tensor  # [sequences, K, Nkv, D]
    value: Tensor
    positions: Tensor  # [sequences, K], rising; -1 once a sequence has no more real tokens


class Keys(NamedTuple):
    """Keys and values `[B, slots, Nkv, D]`. Token j of the `length` so far is in slot `j % slots`.

    `length` is a tensor in a compiled step, where it must not shape the graph. `mask` is `[B, slots]`,
    true for a real token, and `clean` promises that the other slots hold zeros.
    """

    key: Tensor
    value: Tensor
    mask: Tensor | None
    length: int | Tensor
    kept: Kept | None = None
    clean: bool = False

    def cleaned(self) -> "Keys":
        """With zeros under the mask: a weight of zero does not cancel a NaN."""
        if self.mask is None or self.clean:
            return self
        real = self.mask[:, :, None, None]
        return Keys(
            self.key.where(real, 0), self.value.where(real, 0), self.mask, self.length, self.kept, True
        )

    def slot_positions(self) -> Tensor:
        """The position held by each slot, `[B or 1, slots]`; negative for none or for padding."""
        slots = self.key.shape[1]
        last = self.length - 1
        positions = (last - (last - torch.arange(slots, device=self.key.device)) % slots)[None]
        return positions if self.mask is None else torch.where(self.mask, positions, -1)


class Attention(NamedTuple):
    """Attends `query`, `[B, Sq, N, D]`, the last Sq tokens of `keys`; gives `[B, Sq, N, Dv]`.

    `bounds` are the running totals of the sequences packed into the only batch row.
    """

    query: Tensor
    keys: Keys
    window: int | None
    causal: bool
    scale: float
    softcap: float | None
    dropout: float
    sinks: Tensor | None
    kept_query: Tensor | None
    bounds: list[int] | None

    def reach(self) -> tuple[int, int]:
        """How far back and how far ahead a query sees."""
        span = self.keys.key.shape[1] if self.window is None else self.window - 1
        return span, 0 if self.causal else span

    def needs_gradient(self) -> bool:
        return needs_gradient(self.query, self.keys.key, self.keys.value, self.sinks, self.kept_query)

    def ordered_slots(self) -> tuple[int, int] | None:
        """The first slot and the number of the keys in reach, or None if they may wrap around."""
        length, slots = self.keys.length, self.keys.key.shape[1]
        if isinstance(length, Tensor):
            return None
        first = max(0, length - self.query.shape[1] - self.reach()[0])
        start = first % slots
        return (start, length - first) if start + length - first <= slots else None

    def sequences(self) -> list[tuple[int, int, int]]:
        """For each sequence, the positions of its first key, of its first query, and of its end."""
        length = int(self.keys.length)
        bounds, first_query = self.bounds or [0, length], length - self.query.shape[1]
        return [(bounds[i], max(bounds[i], first_query), bounds[i + 1]) for i in range(len(bounds) - 1)]


class Store(NamedTuple):
    """Writes `key` and `value`, `[B, S, N, D]`, into their rings from token `start` on. S <= slots."""

    key: Tensor
    value: Tensor | None
    key_ring: Tensor
    value_ring: Tensor
    start: int | Tensor
