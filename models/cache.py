"""The cache of all layers of a decoder."""

from layers import KVCache
from layers.cache.face import Cache
from layers.cache.ledger import Ledger
from models.replay import Replayer


class DecoderCache(Cache):
    """The members of `KVCache`, over all layers. Made by a model's `new_cache`."""

    def __init__(self, layers: list[KVCache]) -> None:
        """Joins each layer's own empty cache, which says what that layer needs."""
        first = layers[0].ledger
        needs = [pages for layer in layers for pages in layer.ledger.layers]
        super().__init__(Ledger(needs, first.rollback, first.max_length))
        self.replayer = Replayer()

    def __repr__(self) -> str:
        return f"DecoderCache(length={self.length}, layers={len(self.ledger.layers)}, nbytes={self.nbytes})"
