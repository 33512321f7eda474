"""What all blocks share: where their weights are made, how they are reset, and `explain`."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from layers import backends
from layers._support import checks
from layers.cache.protocol import Cache
from layers.settings import Configured

Device: TypeAlias = torch.device | str | int | None


class Block(Configured):
    """Is the base class of the public blocks."""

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
