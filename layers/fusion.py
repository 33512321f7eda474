"""When a fused step may stand in for calling a module."""

from torch import nn
from torch.nn.modules import module as _hooks


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether `module` is exactly a `kind` and nothing would notice that it was not called."""
    return type(module) is kind and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _hooks._global_forward_hooks
        or _hooks._global_forward_pre_hooks
        or _hooks._global_backward_hooks
        or _hooks._global_backward_pre_hooks
    )
