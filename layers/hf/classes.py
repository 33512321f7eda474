"""Swapping an object's class keeps its identity for those who hold, hook or wrap it."""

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
