"""The cache that users hold."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from layers.cache.lengths import ActiveRows
from layers.cache.manager import CacheManager
from layers.cache.padding import TakenOut
from layers.cache.planned_step import PlannedStep, StepPlan
from layers.cache.protocol import Cache, OpenStep, open_step
from layers.cache.spec import CacheSpec

_Self = TypeVar("_Self", bound="KVCache")


class KVCache(Cache):
    """Holds what a layer's `cache_spec` names. It is allocated by its first call and written in place."""

    def __init__(
        self,
        spec: CacheSpec,
        rollback: int = 0,
        max_length: int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.spec = spec
        self.manager = CacheManager(spec, rollback, max_length, dtype)

    @property
    def length(self) -> int:
        """This counts the tokens so far, masked ones included, and unequal rows as if they were padded."""
        return self.manager.length()

    @property
    def nbytes(self) -> int:
        """This counts the bytes of storage, used or not."""
        return self.manager.nbytes()

    def rewind(self, n: int) -> None:
        """Forget the last `n` tokens: with a window, to at most `rollback` before the greatest length."""
        self.manager.rewind(n)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Reorder, repeat or drop batch rows, in place: row i becomes the old row `rows[i]`."""
        self.manager.select(rows)

    def clone(self: _Self) -> _Self:
        """Return an independent copy, to continue one prefix in several ways."""
        return copy.copy(self)

    scratch = clone

    def step(self, tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, unpad: bool) -> OpenStep:
        if cu_seqlens is not None:
            raise ValueError("a KVCache cannot be used with cu_seqlens; pass key_mask, or use a PagedKV")
        if 0 in tokens.shape[:2]:
            return open_step(None, tokens, mask)
        if not unpad or mask is None:
            return self._opened(self.manager.plan(tokens, mask, None))
        return (
            self._opened(self.manager.plan(tokens, None, None))
            if mask.all()
            else self._unpadded(tokens, mask)
        )

    def step_rows(self, tokens: Tensor, active: ActiveRows, verifies: bool = False) -> PlannedStep:
        """Begin a step that only the `active` rows take, and which `verifies` draft tokens or not."""
        return self._opened(self.manager.plan(tokens, None, active, verifies))

    def _opened(self, plan: StepPlan) -> PlannedStep:
        return PlannedStep(self, plan, self.manager.names, partial(self.manager.commit, plan))

    def _unpadded(self, tokens: Tensor, mask: Tensor) -> OpenStep:
        """Plan a step over the real tokens alone. The padding still counts for `length` and `rewind`."""
        manager, real = self.manager, mask.tolist()
        counts = {row: sum(own) for row, own in enumerate(real) if any(own)}
        padding = TakenOut(mask, len(counts) if len(set(counts.values())) <= 1 else 1)
        state = manager.state_for(len(real), tokens)
        padded_length = state.padded_length.padded(state.rows.read(), real)
        step = OpenStep(partial(manager.take, state._replace(padded_length=padded_length)))
        if counts:
            active = ActiveRows(list(counts), list(counts.values()), len(real))
            plan = manager.plan(padding.remove(tokens), None, active)
            plan.after = plan.after._replace(padded_length=padded_length)
            step = self._opened(plan)
        step.padding = padding
        return step

    def __copy__(self: _Self) -> _Self:
        other = object.__new__(type(self))
        parts: dict[str, Any] = {name: copy.copy(part) for name, part in vars(self).items()}
        vars(other).update(parts)
        return other

    def __repr__(self) -> str:
        return f"{type(self).__name__}(length={self.length}, nbytes={self.nbytes})"
