"""Recurrent states, which cannot be cut back as pages can, and yet survive a failed step and a rewind.

A step reads one copy of a row's state and writes another, and only its commit swaps the two. With a
rollback there is a second such pair, which trails `rollback` tokens behind. After a rewind, the next step
starts from there, and first goes over the tokens in between again, from a ring that holds their inputs.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import abandon_recording, outside_inference_mode
from layers.cache.block_table import BlockTable
from layers.cache.storage import Storage


def copies_for(rollback: int) -> int:
    return 4 if rollback else 2


class Progress(NamedTuple):
    """Counts the tokens that each of one row's states has taken in, alike in every recurrent layer."""

    newest: int = 0
    trailing: int = 0
    side: int = 0  # which of each pair is in use


def advanced(
    progress: tuple[Progress, ...], steps: Iterable[tuple[int, int, int]], rollback: int
) -> tuple[tuple[Progress, ...], Tensor]:
    """Work out the spans of a `DeltaRuleCall` from each row's number, and its length before and after."""
    after, spans = list(progress), []
    for row, begin, end in steps:
        newest, trailing, side = progress[row]
        source, target = (row * copies_for(rollback) + own for own in (side, 1 - side))
        after[row] = Progress(end, max(trailing, end - rollback), 1 - side)
        first = (source, target, begin, end) if newest == begin else (source + 2, target, trailing, end)
        second = source + 2, target + 2, trailing, after[row].trailing
        spans.append((first, second) if rollback else (first,))
    return tuple(after), torch.tensor(list(zip(*spans, strict=True)), device="cpu")


class StateStorage(Storage):
    """Holds one layer's states, `[B, copies, ...]`, in `kept`. It has the retention of the layer's rings."""

    def hold(self, like: Tensor, shape: tuple[int, ...], table: BlockTable) -> Tensor:
        """Return all copies of all rows, `[slots, *shape]`."""
        if not self.kept:
            abandon_recording()
            with outside_inference_mode():
                self.kept = (like.new_zeros(len(table.rows), copies_for(table.rollback), *shape),)
        (held,) = self.kept
        if (held.shape[2:], held.dtype, held.device) != (shape, like.dtype, like.device):
            raise ValueError(
                f"the cache holds states of {checks.describe(held[0, 0])}, "
                f"but this layer's are {like.dtype} of shape {list(shape)} on {like.device}"
            )
        return held.flatten(0, 1)

    def nbytes_for(self, tokens: int, table: object) -> int:
        return sum(x[0].nbytes for x in self.kept)
