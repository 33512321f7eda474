"""Swapping an object's class keeps its identity for those who hold, hook or wrap it."""

import functools
from types import MethodType
from typing import Any


def swap_class(owner: Any, cls: type) -> None:
    """Set the class, and rebind the methods that a wrapper such as accelerate's keeps on the object."""
    old, owner.__class__ = type(owner), cls
    for name, member in vars(owner).items():
        if isinstance(member, MethodType) and member.__self__ is owner:
            for method in ("forward", "update"):
                if member.__func__ is getattr(old, method, None):
                    vars(owner)[name] = MethodType(getattr(cls, method), owner)


@functools.cache
def combined(ours: Any, base_class: Any) -> type:
    """Build a subclass of both. It keeps the name, by which transformers and accelerate know it."""
    return type(base_class.__name__, (ours, base_class), {"own_class": base_class})


def allocate(bases: tuple[type, type]) -> object:
    """Make an empty object of a combined class, which pickle cannot find by its name."""
    return object.__new__(combined(*bases))


def own_class(module: object) -> Any:
    return getattr(module, "own_class", type(module))
