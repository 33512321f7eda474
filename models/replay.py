"""Decode steps on the CPU, replayed from a recording for as long as nothing about the model changes.

A small model's step spends as long in Python as in its kernels. Only a step that consists of native
kernels alone is replayed, and only through unhooked modules of our own types.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from layers import KVCache
from layers.backends.calls import needs_gradient
from layers.backends.cpu.recording import Recording
from layers.fusion import is_plain
from layers.tracing import raw_memory_refusal

_FIRST_ATTEMPT = 3  # recording costs about two steps, which a very short answer would not win back


class _Snapshot:
    """The state of some modules that a recording took for granted."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._types = list(map(type, modules))
        self._modules = modules
        self._live: list[dict[str, Any]] = [
            members
            for module in modules
            for members in (vars(module), module._modules, module._parameters)
            if members
        ]
        self._copies = [dict(members) for members in self._live]
        self._weights = [weight for module in modules for weight in module.parameters(recurse=False)]
        self._held = [weight.detach() for weight in self._weights]  # so that no address is used again
        self._addresses = list(map(Tensor.data_ptr, self._weights))
        self._settings = self._global_settings()

    @staticmethod
    def _global_settings() -> tuple[object, ...]:
        # Registering any kind of hook anywhere takes the next id.
        return RemovableHandle.next_id, torch.get_num_threads(), torch.is_autocast_enabled("cpu")

    def holds(self, root: nn.Module) -> bool:
        try:
            same_members = self._live == self._copies
        except RuntimeError:  # identical values are never compared, so this was a replaced tensor
            return False
        return (
            same_members
            and root is self._modules[0]
            and self._global_settings() == self._settings
            and list(map(type, self._modules)) == self._types
            and list(map(Tensor.data_ptr, self._weights)) == self._addresses
        )


class _RecordedStep:
    def __init__(
        self, decoder: nn.Module, caches: list[KVCache], inputs: list[Tensor], run: Callable[[], Tensor]
    ) -> None:
        self._length, self._inputs = caches[0].length, inputs
        self._storage = [cache._steady_storage() for cache in caches]
        with Recording() as self.recording:
            self.output = run()
        self._snapshot = _Snapshot(list(decoder.modules()))

    def applies(self, decoder: nn.Module, caches: list[KVCache], inputs: list[Tensor]) -> bool:
        return (
            [cache._steady_storage() for cache in caches] == self._storage
            and [(x.shape, x.dtype) for x in inputs] == [(x.shape, x.dtype) for x in self._inputs]
            and self._snapshot.holds(decoder)
        )

    def replay(self, caches: list[KVCache], inputs: list[Tensor]) -> None:
        with torch.inference_mode():  # the recorded step may have run in it
            for recorded, new in zip(self._inputs, inputs, strict=True):
                recorded.copy_(new)
        self.recording.replay(caches[0].length - self._length)
        for cache in caches:
            cache._count_replayed_token()


class Replayer:
    """Belongs to one cache. A copy starts empty, since a recording holds the original's addresses."""

    def __init__(self) -> None:
        self._step: _RecordedStep | None = None
        self._steps_run, self._next_attempt = 0, _FIRST_ATTEMPT

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replayer, ()

    def decode(
        self, decoder: nn.Module, caches: list[KVCache], inputs: list[Tensor], run: Callable[[], Tensor]
    ) -> Tensor:
        """`run()`, which takes `inputs` for one token through the decoder's layers and into `caches`."""
        if raw_memory_refusal() is not None or needs_gradient(*inputs):
            return run()
        if self._step is not None:
            if self._step.applies(decoder, caches, inputs):
                self._step.replay(caches, inputs)
                return self._step.output.clone()
            self._step, self._steps_run, self._next_attempt = None, 0, _FIRST_ATTEMPT

        self._steps_run += 1
        if self._steps_run < self._next_attempt:
            return run()
        self._next_attempt *= 4  # a model that cannot be replayed is tried ever more rarely
        if not all(map(_is_ours, decoder.modules())) or None in [cache._steady_storage() for cache in caches]:
            return run()
        step = _RecordedStep(decoder, caches, inputs, run)
        self._step = step if step.recording.complete else None
        return step.output.clone()


def _is_ours(module: nn.Module) -> bool:
    kind = type(module)
    return (
        kind in (nn.ModuleList, nn.Embedding) or kind.__module__.startswith(("layers.", "models."))
    ) and is_plain(module, kind)
