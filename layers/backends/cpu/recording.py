"""Records the native launches of a step so that they can run again without the Python between them.

It is to these kernels what a CUDA graph is to a GPU's: the same launches over the same memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class Length(int):
    """A kernel argument that counts cached tokens: the only kind that changes from step to step."""


class Recording(TorchDispatchMode):
    """Enter it around one step. It is `complete` if PyTorch did nothing but allocate and take views."""

    admits_raw_kernels = True

    def __init__(self) -> None:
        super().__init__()
        self.complete = True
        self._launches: list[tuple[Any, list[Any]]] = []
        self._lengths: list[tuple[list[Any], int, int]] = []
        self._tensors: list[object] = []  # the launches hold only their addresses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket not in _ALLOCATIONS and (
            func._schema.is_mutable or not _is_view(result, args)
        ):
            self.complete = False
        self._tensors.append(result)
        return result

    def add(self, kernel: Any, arguments: tuple[Any, ...]) -> None:
        own = list(arguments)
        self._launches.append((kernel, own))
        self._lengths += [(own, i, value) for i, value in enumerate(own) if isinstance(value, Length)]

    def replay(self, tokens_later: int) -> None:
        """The caller vouches that all tensors from outside the step still lie where they did."""
        for arguments, i, length in self._lengths:
            arguments[i] = length + tokens_later
        for kernel, arguments in self._launches:
            kernel(*arguments)


def _is_view(result: object, args: Any) -> bool:
    if not (isinstance(result, Tensor) and args and isinstance(args[0], Tensor)):
        return False
    return result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()
