"""`patch(model)` puts our layers into a transformers model, and `unpatch(model)` undoes it."""

from layers.hf.patching import patch, unpatch
from layers.hf.rotary import RotaryEmbedding

__all__ = ["RotaryEmbedding", "patch", "unpatch"]
