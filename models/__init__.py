"""Loads Qwen and DeepSeek checkpoints into decoders built on `layers`, and generates from them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.generation.scheduler import Step
    from models.generation.streaming import generate, stream
    from models.loading.initializer import from_config
    from models.loading.loader import load

__all__ = ["Step", "from_config", "generate", "load", "stream"]
_LOADERS = {"from_config": "models.loading.initializer", "load": "models.loading.loader"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ropewalk-generate --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _LOADERS.get(name, "models.generation.streaming")
    return getattr(importlib.import_module(home), name)
