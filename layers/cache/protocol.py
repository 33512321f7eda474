"""The one way in which a layer uses its `cache` argument, whatever was passed for it.

    with open_step(cache, hidden, key_mask) as step:
        keys = step["kv"].append(key, value)

`open_step` checks the mask and plans the step, and leaving the block without an error commits it. A step is
itself a cache, for the submodules. Opening it again plans and commits nothing, so a layer is written alike
for use alone, inside a decoder, and under the scheduler.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from layers._support import checks
from layers._support.cu_seqlens import checked_cu_seqlens
from layers.backends.ops import DeltaRuleCall, History, Keys, Places
from layers.cache.keep_first import find_kept
from layers.cache.padding import NO_PADDING, MovedToTheEnd, Padding, packed_places, positions_under
from layers.cache.spec import Retention

_Step = TypeVar("_Step", bound="OpenStep")


class Cache:
    """Whatever a layer takes as `cache` derives from this."""

    def step(self, tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, unpad: bool) -> "OpenStep":
        """Plan a step for `open_step`, which has checked the mask."""
        raise NotImplementedError

    def scratch(self) -> "Cache":
        """Return a cache like this one on which a call leaves no trace, for `explain`."""
        return self


class OpenStep(Cache):
    """Shows a step to a layer. This base class is the step without a cache, which stores nothing.

    Attributes:
        owner: The cache that the step belongs to, or None.
        mask: `[B, S]`, true for a real token, unless the cache stores the mask itself.
        cu_seqlens: The boundaries of packed sequences without a cache, in int64 on the host.
        padding: Rearranges the caller's tokens into the step's, if it was opened with `unpad`.
        following: For a rotary rule that follows the length, how many tokens of its own call come after each
            token. None makes the step one call for all its rows.
    """

    owner: Cache | None = None
    mask: Tensor | None = None
    cu_seqlens: Tensor | None = None
    padding: Padding = NO_PADDING
    following: Tensor | int | None = None

    def __init__(self, commit: Callable[[], None] | None = None) -> None:
        """Only the outermost view of a step has a `commit`."""
        self._commit = commit

    def __enter__(self: _Step) -> _Step:
        return self

    def __exit__(self, error: Any, value: Any, traceback: Any) -> None:
        if error is None and self._commit is not None:
            self._commit()

    def __getitem__(self, name: str) -> "OpenStep":
        """Narrow the step to the storage, or the submodule, that has this name in the layer's spec."""
        return self

    def step(self, tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, unpad: bool) -> "OpenStep":
        step = OpenStep()
        # A hook may have changed the tokens since an outer module opened this step, so check again.
        if mask is None and self.mask is not None:
            mask = checks.token_mask("the step's mask", self.mask, tokens.shape[:2], tokens.device)
        if (cu_seqlens := self.cu_seqlens if cu_seqlens is None else cu_seqlens) is not None:
            step.cu_seqlens = checked_cu_seqlens(cu_seqlens, tokens.shape[1])
        if unpad and mask is not None:
            step.padding = MovedToTheEnd(mask)
        else:
            step.mask = mask
        return step

    def append(
        self, key: Tensor, value: Tensor, retention: Retention | None = None, backend: str | None = None
    ) -> Keys:
        """Store keys and values `[B, S, Nkv, D]`, and return them after all earlier ones.

        A layer whose window may be reassigned passes its present `retention` and `backend`.
        """
        keys = Keys(key, value, self.mask)
        if retention is None or not retention.keep_first or key.numel() == 0:
            return keys
        return keys._replace(kept=find_kept(keys, retention.keep_first, self.cu_seqlens))

    def find(self, retention: Retention) -> Keys:
        """Return the keys, if the step's own are among them already."""
        raise ValueError("key must be a floating-point tensor, got NoneType; only a PagedKV may go without")

    def remember(self, recent: Tensor) -> History:
        """Store `[B, S, C]` in a ring, and return it beside the earlier tokens that the ring holds."""
        return History(recent)

    def recur(self, call: DeltaRuleCall, run: Callable[[DeltaRuleCall], Tensor]) -> Tensor:
        """Run the delta rule on from the stored state, and store the state after it."""
        return run(call)

    def prepared(self) -> Tensor | None:
        """Return any result that was worked out for this storage's layer before the first layer ran."""
        return None

    def rows(self) -> int:
        """Count the rows of a cache that take part."""
        return 0

    def has_tokens(self) -> bool:
        """Say whether this storage has been written to before."""
        return False

    def positions(self, tokens: Tensor) -> Tensor:
        """Return the rotary positions of the step's `tokens`, `[B or 1, S]`."""
        if self.cu_seqlens is not None:
            real = (
                self.cu_seqlens.new_ones(tokens.shape[1], dtype=torch.bool)
                if self.mask is None
                else self.mask[0]
            )
            return packed_places(self.cu_seqlens, real)[1][None]
        if self.mask is not None:
            return positions_under(self.mask)
        # Positions that are known on the host stay there, where the rotary table can check them for free.
        return torch.arange(tokens.shape[1], device="meta" if tokens.is_meta else "cpu")[None]

    def places(self, tokens: Tensor, rate: int | None = None) -> Places:
        """Return the row and the position of each token, or of each group of `rate` that they touch."""
        return Places.from_start(
            tokens.shape[0], Retention(rate=rate).entries_for(tokens.shape[1]), tokens.device
        )

    def last_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """Return the last `count` tokens of each row, `[R, count, ...]`, or all if `count` is 0."""
        return hidden[:, -count:]


_NO_CACHE = OpenStep()


def open_step(
    cache: Cache | None, tokens: Tensor, mask: Tensor | None = None, cu_seqlens: Tensor | None = None, *,
    unpad: bool = False, mask_name: str = "key_mask",
) -> OpenStep:  # fmt: skip
    """Begin a step, for use in a `with` statement.

    Args:
        tokens: Any tensor `[B, S, ...]` of the step. Packed tokens are one row.
        mask: `[B, S]`, true or 1 for a real token.
        cu_seqlens: The boundaries of packed sequences, from 0 to S.
        unpad: Keeps the padding from the layers, through `step.padding`, instead of masking it.
    """
    if cache is None:
        cache = _NO_CACHE
    elif not isinstance(cache, Cache):
        raise ValueError(f"cache must be a KVCache from new_cache() or a PagedKV, got {type(cache).__name__}")
    if mask is not None:
        mask = checks.token_mask(mask_name, mask, tokens.shape[:2], tokens.device)
    return cache.step(tokens, mask, cu_seqlens, unpad)
