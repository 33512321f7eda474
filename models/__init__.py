"""Loads Qwen and DeepSeek checkpoints into decoders built on `layers`, and generates from them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from models.generation.scheduler import Step
    from models.generation.streaming import generate, stream
    from models.loading.loader import load

__all__ = ["Step", "generate", "load", "stream"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ropewalk-generate --help` does not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "models.loading.loader" if name == "load" else "models.generation.streaming"
    return getattr(importlib.import_module(home), name)
