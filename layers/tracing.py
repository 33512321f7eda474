"""The ways in which PyTorch may be watching a call, for code that reads values or raw memory."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])

# Wrapper subclasses such as DTensor report a device, but have no memory of their own.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def current_mode() -> Any:
    return torch.utils._python_dispatch._get_current_dispatch_mode()


def is_transformed() -> bool:
    """Whether a `torch.func` transform, a dispatch mode or the JIT tracer is at work. Not in a graph."""
    return bool(
        (torch._C._len_torch_dispatch_stack() and not getattr(current_mode(), "admits_raw_kernels", False))
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def readable(tensor: Tensor) -> bool:
    """Whether looking at the values is free: no wait for a device, and no break in a graph or trace."""
    return tensor.is_cpu and not (torch.compiler.is_compiling() or is_transformed())


def raw_memory_refusal() -> str | None:
    """Why no kernel may bypass the dispatcher now. Under `torch.compile` they go through custom ops."""
    if torch.compiler.is_compiling():
        return (
            "an exported program should run without this library" if torch.compiler.is_exporting() else None
        )
    if is_transformed() or forward_ad._current_level >= 0:
        return "a tracer, dispatch mode or function transform would miss its work"
    return None


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """For making tensors that outlive the call, and may later be written to or saved for a backward."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    # `torch.inference_mode` wraps this in Python, where Ctrl-C could land and leave the mode switched.
    return torch._C._InferenceMode(False)


def constant_in_graphs(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
