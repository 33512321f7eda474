"""The drop-in for transformers models: `patch(model)`, and `unpatch(model)` to undo it."""

from layers.hf.patching import patch, unpatch
from layers.hf.rotary import RotaryEmbedding

__all__ = ["RotaryEmbedding", "patch", "unpatch"]
