"""What all blocks share: where their weights are made, how they are reset, and `explain`."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from layers import backends
from layers._support import checks
from layers.cache.protocol import Cache
from layers.settings import Configured, refuse_change

Device: TypeAlias = torch.device | str | int | None


class Block(Configured):
    """Is the base class of the public blocks."""

    _arguments: ClassVar[frozenset[str]] = frozenset()  # the names that its constructors take
    _is_built = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if (build := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(build)
        def __init__(self: Block, *arguments: Any, **options: Any) -> None:
            build(self, *arguments, **options)
            self._is_built = type(self).__init__ is __init__  # or a subclass's constructor goes on

        cls.__init__ = __init__  # type: ignore[assignment, method-assign]
        cls._arguments |= set(inspect.signature(build).parameters)

    def __setattr__(self, name: str, value: Any) -> None:
        # Most arguments go to submodules, so a new attribute of the same name would change nothing.
        if self._is_built and name in self._arguments and not hasattr(self, name):
            refuse_change(self, name, value)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Draw all weights anew, including those of the submodules. Call it after `to_empty`."""
        reset_children(self)

    def explain(self, *arguments: Any, **options: Any) -> str:
        """Name the operators that `forward` would use, and why each faster one is passed over."""
        if isinstance(cache := options.get("cache"), Cache):
            options["cache"] = cache.scratch()
        with backends.explaining() as lines:
            self(*arguments, **options)
        return "\n".join(dict.fromkeys(lines))


def reset_children(module: nn.Module) -> None:
    for child in module.children():
        if callable(reset := getattr(child, "reset_parameters", None)):
            reset()
        else:
            reset_children(child)


@contextlib.contextmanager
def building(block: nn.Module, device: Device, dtype: torch.dtype | None) -> Iterator[None]:
    """Make the tensors of `block` on `device`, and give them `dtype`."""
    checks.optional_dtype("dtype", dtype)
    try:
        place = contextlib.nullcontext() if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must name a torch device, got {device!r}") from error
    with place:
        yield
    if dtype is not None:
        block.to(dtype)


def size_or(default: int, name: str, value: object) -> int:
    """Check a size that may be left out."""
    return checks.integer(name, max(default, 1) if value is None else value)


def check_hidden(hidden: Tensor, size: int) -> None:
    checks.float_tensor("hidden", hidden)
    if hidden.shape[-1:] != (size,):
        raise ValueError(f"hidden must have {size} channels on its last axis, got {list(hidden.shape)}")
