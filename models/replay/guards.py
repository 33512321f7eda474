"""Notes all that a recorded step assumed about a model and a cache, and checks quickly that it holds."""

import sys
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from layers._support.torch_state import forward_hook_dicts, member_dicts
from layers.backends.cpu import native
from layers.backends.cpu.linear import may_round_floats
from layers.cache.storage import Storage
from layers.quantization.tensor import QuantizedTensor
from layers.rotary.angles import Angles

_DTYPE, _REQUIRES_GRAD = attrgetter("dtype"), attrgetter("requires_grad")


def _settings() -> tuple[object, ...]:
    return torch.get_num_threads(), torch.is_autocast_enabled("cpu"), may_round_floats()


class Guards:
    """Checks a model for changes by identities, never values, and runs no Python per module."""

    def __init__(self, modules: list[nn.Module], storages: Sequence[Storage]) -> None:
        self._modules, self._types = modules, list(map(type, modules))
        classes = {base for cls in {*self._types, Angles} for base in cls.__mro__[:-1]}
        files = {sys.modules[cls.__module__] for cls in classes}
        self._classes = list(map(vars, classes))
        self._dicts: list[dict[Any, Any]] = [
            *map(vars, chain(modules, storages, files)),
            *(own for m in modules for own in member_dicts(m) if own),
            *forward_hook_dicts(modules),
        ]
        self._quantized = [
            x for m in modules for x in m.parameters(recurse=False) if isinstance(x, QuantizedTensor)
        ]
        # Held, so that none of their ids can be used again.
        self._members = [
            x
            for own in (*self._classes, *self._dicts, *map(vars, self._quantized))
            for x in (*own, *own.values())
        ]
        self._ids = self._member_ids()

        self._tensors = [
            x
            for x in self._members
            if isinstance(x, Tensor)
            and x.is_cpu
            and x.layout is torch.strided
            and not isinstance(x, QuantizedTensor)
        ]
        self._tensors += [x for own in storages for x in own.tensors()]
        self._aliases = [x.detach() for x in self._tensors]  # they also keep each address from other use
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._dtypes = list(map(_DTYPE, self._tensors))
        self._settings = _settings()

    def _member_ids(self) -> bytes:
        # `.to()` swaps a quantized weight's very dict, so that is asked for anew.
        classes, quantized = map(MappingProxyType.copy, self._classes), map(vars, self._quantized)
        return native.kernels.member_ids([*classes, *self._dicts, *quantized])

    def holds(self) -> bool:
        tensors = self._tensors
        return (
            _settings() == self._settings
            and self._member_ids() == self._ids
            and list(map(type, self._modules)) == self._types
            and list(map(Tensor.data_ptr, tensors)) == self._addresses
            and list(map(_DTYPE, tensors)) == self._dtypes
            and all(map(Tensor.is_set_to, tensors, self._aliases))  # the same shape and strides
            and not (torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, chain(tensors, self._quantized))))
        )
