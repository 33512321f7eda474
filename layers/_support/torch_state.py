"""The ways in which PyTorch may be watching a call, for code that reads values or raw memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Function = TypeVar("_Function", bound=Callable[..., object])
_Result = TypeVar("_Result")

# Wrapper subclasses such as DTensor report a device, but have no memory of their own.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def constant_in_graphs(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds it takes to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def _in_torch_export() -> bool:
    """Asked from outside the graph, since the compiler of torch 2.10 always answers yes."""
    return torch.compiler.is_exporting()


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def current_recording() -> Any:
    """The `Recording` of a step for replay, if that is the only dispatch mode at work. Not in a graph."""
    if torch._C._len_torch_dispatch_stack() != 1:
        return None
    mode = torch.utils._python_dispatch._get_current_dispatch_mode()
    return mode if getattr(mode, "admits_raw_kernels", False) else None


def abandon_recording() -> None:
    """For work that would not come out the same if it were replayed."""
    if not torch.compiler.is_compiling() and (recording := current_recording()) is not None:
        recording.complete = False


def is_transformed() -> bool:
    """Whether a `torch.func` transform, a dispatch mode or the JIT tracer is at work. Not in a graph."""
    return bool(
        (torch._C._len_torch_dispatch_stack() and current_recording() is None)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_batched(gradient: Tensor) -> bool:
    """Whether a backward pass is under `vmap`, or under the older one of `is_grads_batched=True`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(gradient) or functorch.is_legacy_batchedtensor(gradient)


def is_exporting() -> bool:
    """Whether `torch.export` or the JIT tracer, which the older ONNX exporter uses, is writing a program."""
    return _in_torch_export() or (not torch.compiler.is_compiling() and torch._C._is_tracing())


def is_fixed(*sizes: int) -> bool:
    """Whether a program that is being exported has only one value for each of these sizes."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    return all(not isinstance(size, Tensor) and has_static_value(size) for size in sizes)


def never_exceeds(size: int, limit: int) -> bool:
    """Whether that holds for every value that the size has in a program that is being exported."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not isinstance(size, Tensor) and statically_known_true(size <= limit)


def capped(limit: int, size: int) -> int:
    """The smaller of the two. An export with a dynamic size gets the limit: it cannot reshape by a `min`."""
    if isinstance(size, Tensor):  # as the JIT tracer has it
        return size.clamp(max=limit)
    return limit if _in_torch_export() and not is_fixed(size) else min(limit, size)


def readable(tensor: Tensor) -> bool:
    """Whether looking at the values is free: no wait for a device, and no graph or recording to spoil."""
    if not tensor.is_cpu or torch.compiler.is_compiling() or is_transformed():
        return False
    recording = current_recording()
    return recording is None or not recording.complete


def raw_memory_refusal() -> str | None:
    """Why no kernel may bypass the dispatcher now. Under `torch.compile` they go through custom ops."""
    if torch.compiler.is_compiling():
        return "an exported program should run without this library" if _in_torch_export() else None
    if is_transformed() or forward_ad._current_level >= 0:
        return "a tracer, dispatch mode or function transform would miss its work"
    return None


def storage_refusal(*tensors: Tensor | None) -> str | None:
    """Why a kernel cannot take what lies at these tensors' addresses for their values."""
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return f"it takes plain tensors, not a {type(tensor).__name__}"
        if not torch.compiler.is_compiling() and tensor.is_neg():  # a custom operator gets them resolved
            return "it reads memory, which holds the opposite of a lazily negated tensor"
    return None


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """For making tensors that outlive the call, and may later be written to or saved for a backward."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    # `torch.inference_mode` wraps this in Python, where Ctrl-C could land and leave the mode switched.
    return torch._C._InferenceMode(False)


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    """Brings autograd back inside a custom operator, which is run below it."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
        excluded = excluded.remove(key)
    included = torch._C._dispatch_tls_local_include_set()
    with torch._C._ForceDispatchKeyGuard(included, excluded), outside_inference_mode(), torch.enable_grad():
        yield


def without_gradients(function: Callable[..., _Result], *arguments: object) -> _Result:
    enabled = torch.is_grad_enabled()
    try:
        with torch.no_grad():
            return function(*arguments)
    finally:
        torch.set_grad_enabled(enabled)  # a Ctrl-C may have landed inside `no_grad` itself
