"""The cache of all layers of a decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers.cache.kv_cache import KVCache
from layers.cache.spec import CacheSpec
from models.replay.replayer import Replayer


class DecoderCache(KVCache):
    """Holds each layer's storage under the layer's number, and the recordings of steps over them."""

    def __init__(
        self, spec: CacheSpec, rollback: int, max_length: int | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__(spec, rollback, max_length, dtype)
        self.replayer = Replayer()
        self.in_stream = False

    def run_for_stream(self, forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
        """Call `forward`, and meanwhile let the model know that a sampler will read its logits."""
        try:
            self.in_stream = True
            return forward(*arguments)
        finally:
            self.in_stream = False
