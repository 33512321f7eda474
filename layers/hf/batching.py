"""A patched model runs its own attention during continuous batching, which takes no other."""

import weakref
from typing import Any

from transformers import ContinuousBatchingManager

from layers.hf.classes import swap_class
from layers.hf.configs import IMPLEMENTATION, own_implementation, set_implementation


class BatchingEntry:
    """This replaces one model's `init_continuous_batching`, which `generate_batch` calls too."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)  # a cycle would keep the weights in memory after `del model`

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return BatchingEntry, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (model := self._model()) is None:
            raise ReferenceError("the model is gone; keep it in a variable to call init_continuous_batching")
        parts = [
            part
            for part in model.modules()
            if "ropewalk_config" in vars(part) and part.config._attn_implementation == IMPLEMENTATION
        ]
        try:
            for part in parts:
                set_implementation(part.config, own_implementation(part.ropewalk_config))
            manager: Any = type(model).init_continuous_batching(model, *args, **kwargs)
        except BaseException:
            for part in parts:
                set_implementation(part.config, IMPLEMENTATION)
            raise
        if not isinstance(manager, _Manager):  # as one is that was kept from an earlier call
            swap_class(manager, _Manager)
            manager.chosen = {part: part.config._attn_implementation for part in parts}
        manager.lend(True)
        return manager


class _Manager(ContinuousBatchingManager):
    """This manager gives the model our attention back whenever its thread has ended."""

    chosen: dict[Any, str]  # the implementation that transformers took for each part of the model

    def lend(self, lent: bool) -> None:
        for part, implementation in self.chosen.items():
            if "ropewalk_config" in vars(part):  # unless it was unpatched meanwhile
                set_implementation(part.config, implementation if lent else IMPLEMENTATION)

    def start(self) -> None:
        self.lend(True)
        super().start()

    def stop(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().stop(*args, **kwargs)
        finally:
            self.lend(self.is_running())

    def join(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().join(*args, **kwargs)
        finally:
            self.lend(self.is_running())
