"""This module tells how PyTorch is running a call: traced, compiled, transformed or recorded.

It is the only file that uses PyTorch's private names. A decode step calls `readable`, `needs_gradient` and
the two refusals often, so in plain eager mode they call none of our other functions.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., object])
_Result = TypeVar("_Result")
_Class = TypeVar("_Class", bound=type)

# Wrapper subclasses such as DTensor report a device, but have no memory of their own.
PLAIN_TYPES = (Tensor, nn.Parameter)
PARAMETER_FLAG = "_is_param"  # the attribute that `nn.Parameter` sets on a tensor subclass

assert_async = torch._assert_async  # raises when the graph or the device gets there, without a host sync
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
without_torch_function = torch._C.DisableTorchFunctionSubclass
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_functorch = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing


def constant_in_graphs(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def _in_torch_export() -> bool:
    """Ask from outside the graph, since inside one torch 2.10 always answers yes."""
    return torch.compiler.is_exporting()


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def current_recording() -> Any:
    """Return the replay `Recording` if it is the only active dispatch mode. Do not call this in a graph."""
    if _dispatch_modes() != 1:
        return None
    mode = torch.utils._python_dispatch._get_current_dispatch_mode()
    return mode if getattr(mode, "admits_raw_kernels", False) else None


def abandon_recording() -> None:
    """Mark the step that is being recorded as one that would not come out the same if replayed."""
    if not torch.compiler.is_compiling() and (recording := current_recording()) is not None:
        recording.complete = False


def is_transformed() -> bool:
    """Tell whether `torch.func`, a dispatch mode or the JIT tracer is active. Do not call in a graph."""
    return bool((_dispatch_modes() and current_recording() is None) or _in_functorch() or _in_jit_trace())


def is_batched(gradient: Tensor) -> bool:
    """Tell whether a backward pass is under `vmap`, or under the older one of `is_grads_batched=True`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(gradient) or functorch.is_legacy_batchedtensor(gradient)


def is_exporting() -> bool:
    """Tell whether `torch.export` or the JIT tracer (the older ONNX exporter) is writing a program."""
    return _in_torch_export() or (not torch.compiler.is_compiling() and _in_jit_trace())


def is_fixed(*sizes: int) -> bool:
    """Tell whether each size has only one value in the program that is being exported."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    return all(not isinstance(size, Tensor) and has_static_value(size) for size in sizes)


def never_exceeds(size: int, limit: int) -> bool:
    """Tell whether `size <= limit` for every value of `size` in the program that is being exported."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not isinstance(size, Tensor) and statically_known_true(size <= limit)


def capped(limit: int, size: int) -> int:
    """Return the smaller one, or `limit` for a dynamic size in an export, which cannot reshape by `min`."""
    if isinstance(size, Tensor):  # as the JIT tracer has it
        return size.clamp(max=limit)
    return limit if _in_torch_export() and not is_fixed(size) else min(limit, size)


def readable(tensor: Tensor) -> bool:
    """Tell whether reading the values is free: it neither syncs a device nor spoils a graph or recording."""
    if not tensor.is_cpu or torch.compiler.is_compiling() or _in_functorch() or _in_jit_trace():
        return False
    if not _dispatch_modes():
        return True
    recording = current_recording()
    return recording is not None and not recording.complete


def raw_memory_refusal() -> str | None:
    """Say why no kernel may bypass the dispatcher now. Under `torch.compile` kernels are custom ops."""
    if torch.compiler.is_compiling():
        return "an exported program should run without this library" if _in_torch_export() else None
    maybe_transformed = _dispatch_modes() or _in_functorch() or _in_jit_trace()
    if (maybe_transformed and is_transformed()) or forward_ad._current_level >= 0:
        return "a tracer, dispatch mode or function transform would miss its work"
    return None


def storage_refusal(*tensors: Tensor | None) -> str | None:
    """Say why a kernel cannot read these tensors' values from their addresses."""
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
    """Leave inference mode, so that new tensors can later be written to or saved for a backward pass."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    # `torch.inference_mode` wraps this in Python, where Ctrl-C could land and leave the mode switched.
    return torch._C._InferenceMode(False)


@contextlib.contextmanager
def with_gradients() -> Iterator[None]:
    """Turn autograd back on inside a custom operator, which runs below it."""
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


def recompile_limit(graphs: int, *, accumulated: bool = False) -> contextlib.AbstractContextManager[object]:
    """Let a function compile `graphs` times. `accumulated` also raises the limit over all its instances."""
    names = ["recompile_limit", "accumulated_recompile_limit"] if accumulated else ["recompile_limit"]
    return torch._dynamo.config.patch(dict.fromkeys(names, graphs))


def write_count(tensor: Tensor) -> int:
    return tensor._version


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """List the arguments that the operator's schema marks as written to."""
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(parameter.name) for parameter in parameters if parameter.is_write])


def declare_aliased_results(op: Any) -> None:
    """Mark the two results of an `out=` operator as aliases. Only Python sees the new schema."""
    op._schema = torch._C.parse_schema(
        str(op._schema).replace("-> (Tensor, Tensor)", "-> (Tensor(a), Tensor(b))")
    )


def has_hooks(module: nn.Module, *, forward: bool = True) -> bool:
    """Tell whether calling `module` runs a hook. `forward=False` leaves out its own forward hooks."""
    return bool(
        (forward and module._forward_hooks)
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def forward_hooks(module: nn.Module) -> Iterable[Callable[..., object]]:
    return module._forward_hooks.values()


def forward_hook_dicts(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """List the live dicts of the modules' forward hooks and pre-hooks, and then the global ones."""
    own = [hooks for module in modules for hooks in (module._forward_hooks, module._forward_pre_hooks)]
    return [*own, _module._global_forward_hooks, _module._global_forward_pre_hooks]


def member_dicts(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the live dicts of the module's submodules, parameters and buffers."""
    return module._modules, module._parameters, module._buffers


class DispatchMode(TorchDispatchMode):
    """This dispatch mode does not import the compiler, and a Ctrl-C cannot leave it half entered."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would take seconds to import its compiler, only to switch it off here

    def run(self, function: Callable[[], _Result]) -> _Result:
        """Call `function` under this mode. `with self` would run many lines of interruptible Python."""
        try:
            torch._C._push_on_torch_dispatch_stack(self)
            return function()
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def cache_hash_hook(cls: _Class) -> _Class:
    """Let the compiler's cache identify a wrapper tensor by its `cache_hash` method."""
    cls._stable_hash_for_caching = cls.cache_hash  # type: ignore[attr-defined]
    return cls
