"""The cache of all layers of a decoder."""

from collections.abc import Sequence

from layers.cache.kv_cache import Cache
from layers.cache.manager import CacheManager
from layers.cache.storage import Needs
from models.replay.replayer import Replayer


class DecoderCache(Cache):
    """The members of `KVCache`, over all layers. Made by a model's `new_cache`."""

    def __init__(self, needs: Sequence[Needs], rollback: int, max_length: int | None) -> None:
        """`needs` are each layer's."""
        super().__init__(CacheManager(needs, rollback, max_length))
        self.replayer = Replayer()
        self.in_stream = False  # while the model runs a step of `stream`

    def __repr__(self) -> str:
        return f"DecoderCache(length={self.length}, layers={len(self.manager.forms)}, nbytes={self.nbytes})"
