"""The caches as users hold them."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from layers._support import checks
from layers.cache.manager import CacheManager
from layers.cache.storage import Kind, Storage

_Cache = TypeVar("_Cache", bound="Cache")


class Cache:
    """The members that a layer's cache and a model's have in common."""

    def __init__(self, manager: CacheManager) -> None:
        self.manager = manager

    @property
    def length(self) -> int:
        """Tokens fed so far, masked ones included. Rows of unequal length count as if they were padded."""
        return self.manager.length()

    @property
    def nbytes(self) -> int:
        """Bytes of storage, used or not."""
        return self.manager.nbytes()

    def rewind(self, n: int) -> None:
        """Forgets the last `n` tokens: with a window, to at most `rollback` before the greatest length."""
        self.manager.rewind(n)

    def select(self, rows: Sequence[int] | Tensor) -> None:
        """Reorders, repeats or drops batch rows, in place: row i becomes the old row `rows[i]`."""
        self.manager.select(rows)

    def clone(self: _Cache) -> _Cache:
        """An independent copy, to continue one prefix in several ways."""
        return copy.copy(self)

    def __copy__(self: _Cache) -> _Cache:
        other = object.__new__(type(self))
        parts: dict[str, Any] = {name: copy.copy(part) for name, part in vars(self).items()}
        vars(other).update(parts)
        return other


class KVCache(Cache):
    """Made by `SlidingWindowAttention.new_cache`, allocated by its first call and written in place."""

    def __init__(
        self,
        window: int | None,
        keep_first: int,
        rollback: int,
        max_length: int | None,
        values_in_keys: bool = False,
        dtype: torch.dtype | None = None,
        backend: str | None = None,
    ) -> None:
        checks.one_of("dtype", dtype, (None, *checks.FLOAT_DTYPES))
        super().__init__(
            CacheManager(
                [Storage(Kind(window, keep_first), dtype, values_in_keys, backend)], rollback, max_length
            )
        )

    def __repr__(self) -> str:
        return f"KVCache(length={self.length}, window={self.manager.layers[0].kind.window}, nbytes={self.nbytes})"
