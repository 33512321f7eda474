"""When a fused or replayed step may stand in for calling a module."""

from typing import Any, TypeVar

from torch import nn
from torch.nn.modules import module as _hooks

_Kind = TypeVar("_Kind", bound=type)
_Hook = TypeVar("_Hook")
# For each class: its methods as they were written, before anyone could replace one.
_AS_WRITTEN: dict[type, dict[str, Any]] = {}


def replay_safe(kind: _Kind) -> _Kind:
    """Marks a module whose `forward` does nothing but compute from its inputs and its own members."""
    own = {name for base in kind.__mro__[:-2] for name, x in vars(base).items() if callable(x)}
    names = {"forward", "__call__", *(name for name in own if not name.startswith("__"))}
    _AS_WRITTEN[kind] = {name: getattr(kind, name) for name in names}
    return kind


def replayable(hook: _Hook) -> _Hook:
    """Marks a forward hook of our own, all of whose work a recording captures."""
    hook.is_replayable = True  # type: ignore[attr-defined]
    return hook


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` is exactly a transparent `kind`, and nothing would notice that it was not called."""
    return type(module) is kind and not module._forward_hooks and _runs_own_forward(module, kind)


def is_as_written(module: nn.Module) -> bool:
    """Whether `module` is plain but for replayable hooks, and has no other method replaced either."""
    kind = type(module)
    methods = _AS_WRITTEN.get(kind)
    return (
        methods is not None
        and _runs_own_forward(module, kind)
        and all(hasattr(hook, "is_replayable") for hook in module._forward_hooks.values())
        and all(name not in vars(module) and getattr(kind, name) == x for name, x in methods.items())
    )


def _runs_own_forward(module: nn.Module, kind: type[nn.Module]) -> bool:
    # PyTorch has no public way to ask for hooks.
    return (
        kind.forward is _AS_WRITTEN[kind]["forward"]
        and kind.__call__ is _AS_WRITTEN[kind]["__call__"]
        and not (
            module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or "forward" in module.__dict__
            or _hooks._global_forward_hooks
            or _hooks._global_forward_pre_hooks
            or _hooks._global_backward_hooks
            or _hooks._global_backward_pre_hooks
        )
    )


replay_safe(nn.ModuleList)
replay_safe(nn.ModuleDict)
