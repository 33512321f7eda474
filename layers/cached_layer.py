"""The base class of the layers that keep something between steps."""

import torch
from torch import nn

from layers.cache.kv_cache import KVCache
from layers.cache.spec import CacheSpec
from layers.settings import Configured


class CachedLayer(Configured):
    """Declares its storage in `cache_spec`, and reaches it by the same names inside `open_step`."""

    _takes_masks = True  # if not, padding has to be taken out before it

    def cache_spec(self) -> CacheSpec:
        raise NotImplementedError

    def new_cache(
        self, *, rollback: int = 0, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> KVCache:
        """Build an empty cache for this layer.

        Args:
            rollback: How many tokens a cache with a window or a recurrent state can rewind.
            max_length: Fixes the storage, for compiled decoding. It limits the length only without a window.
            dtype: The dtype in which keys and values are stored. It defaults to that of the first keys.
        """
        return KVCache(self.cache_spec(), rollback, max_length, dtype)


def cache_spec_of(module: nn.Module) -> CacheSpec:
    """Ask the outermost cached layer in `module`, since a user may have wrapped it."""
    return next(own for own in module.modules() if isinstance(own, CachedLayer)).cache_spec()


def takes_masks(module: nn.Module) -> bool:
    """Say whether all layers in `module` can mask padding themselves."""
    return all(own._takes_masks for own in module.modules() if isinstance(own, CachedLayer))
