"""This module decides when a fused or replayed step may replace a call of a module."""

from typing import Any, TypeVar

from torch import nn

from layers._support.torch_state import forward_hooks, has_hooks

_Class = TypeVar("_Class", bound=type)
_Hook = TypeVar("_Hook")
# For each class: its methods as they were written, before anyone could replace one.
_AS_WRITTEN: dict[type, dict[str, Any]] = {}


def replay_safe(cls: _Class) -> _Class:
    """Mark a module whose `forward` does nothing but compute from its inputs and its own members."""
    own = {name for base in cls.__mro__[:-2] for name, x in vars(base).items() if callable(x)}
    names = {"forward", "__call__", *(name for name in own if not name.startswith("__"))}
    _AS_WRITTEN[cls] = {name: getattr(cls, name) for name in names}
    return cls


def replayable(hook: _Hook) -> _Hook:
    """Mark a forward hook of our own, all of whose work a recording captures."""
    hook.is_replayable = True  # type: ignore[attr-defined]
    return hook


def is_plain(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Tell whether `module` is exactly the `replay_safe` class `cls`, with its own `forward` and no hook."""
    return (
        type(module) is cls
        and cls.forward is _AS_WRITTEN[cls]["forward"]
        and cls.__call__ is _AS_WRITTEN[cls]["__call__"]
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )


def is_as_written(module: nn.Module) -> bool:
    """Tell whether `module` is `replay_safe`, has only replayable hooks, and has no method replaced."""
    cls = type(module)
    methods = _AS_WRITTEN.get(cls)
    return (
        methods is not None
        and not has_hooks(module, forward=False)
        and all(hasattr(hook, "is_replayable") for hook in forward_hooks(module))
        and all(name not in vars(module) and getattr(cls, name) == x for name, x in methods.items())
    )


replay_safe(nn.ModuleList)
replay_safe(nn.ModuleDict)
