"""The drop-in for transformers models: `patch(model)`, and `unpatch(model)` to undo it."""

from layers.hf.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
