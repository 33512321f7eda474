"""Changes the class of an object that others may hold, hook or wrap, and keeps it the same object."""

from types import MethodType
from typing import Any


def swap_class(owner: Any, kind: type) -> None:
    """A wrapper such as accelerate's keeps the bound method that it wraps on the object. That follows too."""
    old, owner.__class__ = type(owner), kind
    for name, member in vars(owner).items():
        if isinstance(member, MethodType) and member.__self__ is owner:
            for method in ("forward", "update"):
                if member.__func__ is getattr(old, method, None):
                    vars(owner)[name] = MethodType(getattr(kind, method), owner)
