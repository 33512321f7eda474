"""Gives the null CANN its values.

Each of `torch_npu`'s kernels runs as it is, and so checks its arguments and allocates its results. Then
PyTorch's CPU kernel, or the stand-in, computes those results in the same memory. A capture records that
second half, and a replay repeats it, at the captured addresses and with the captured numbers from the host.
"""

import contextlib
import ctypes
import functools
import threading
import warnings

import torch
import torch_npu
from torch.utils._pytree import tree_leaves, tree_map

from layers.backends.npu import devices
from tests.support.npu_stand_in import StandIn
from tests.support.null_cann import gradients

_KEY = "PrivateUse1"
# These need no kernel, or only a copy, which the null CANN does make.
_COMPLETE = {
    "_local_scalar_dense", "_pin_memory", "_reshape_alias", "empty", "empty_like", "empty_strided",
    "empty_with_format", "get_npu_format", "get_storage_size", "is_pinned", "is_set_to", "new_empty_strided",
    "npu_format_cast", "record_stream", "resize_", "resize_as_", "set_",
}  # fmt: skip
# The vendor's kernels would read a result back to size the next one.
_READING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def _on_host(x):
    """The same memory as a CPU tensor, which does not keep it allocated. Other values are left alone."""
    if isinstance(x, torch.device):
        return torch.device("cpu")
    if isinstance(x, torch.Generator):
        return torch.Generator().manual_seed(hash(tuple(x.get_state().tolist())))
    if not isinstance(x, torch.Tensor) or x.is_cpu:
        return x
    if x.numel() == 0:
        return torch.empty(x.shape, dtype=x.dtype)
    held = x.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        held.data_ptr(), _on_host(x.device), held.nbytes()
    )
    alias = torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
    return alias._neg_view() if x.is_neg() else alias


def _reads_back(op, args):
    if op._opname in _INDEXING:
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    return not _READING.isdisjoint(op.tags) and op._opname != "one_hot"


def _with_tensors(op, args):
    """Python is handed a number where the kernel was given one as a tensor, and must hand a tensor on."""

    def restored(parameter, x):
        if isinstance(parameter.type, torch.TensorType) and isinstance(x, bool | int | float):
            return torch.tensor(x, dtype=torch.result_type(like, x))
        return x

    like = next((x for x in args if isinstance(x, torch.Tensor)), 0)
    return [*map(restored, op._schema.arguments, args)]


def _by_name(op, args, kwargs):
    return dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs


@contextlib.contextmanager
def _same_dropout(op, args, kwargs, results):
    """The attention returns the seed and the offset of its dropout, and its backward is given them."""
    if not op._opname.startswith("npu_fusion_attention"):
        yield
        return
    given = _by_name(op, args, kwargs)
    seed = (given.get("seed", 0), given.get("offset", 0)) if op._opname.endswith("grad") else results[4:6]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash(tuple(seed)))
        yield


class NullDevice:
    """Takes over `torch_npu`'s kernels for the rest of the process."""

    def __init__(self):
        cann = ctypes.CDLL("libnullcann.so")
        self._waits = ctypes.c_int.in_dll(cann, "null_cann_waits")
        self._keeps_out = ctypes.c_int.in_dll(cann, "null_cann_keeps_out")
        self._lock = threading.RLock()
        self._capture = None
        self.stand_in = StandIn(devices.family())
        self.replays = 0
        self._libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "npu")}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that kernels are overridden
            for name in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY):
                self._take_over(name)
        self._record_graphs()

    @property
    def waits(self):
        """How often the host has waited for the device. A blocking copy in either direction does."""
        return self._waits.value

    def around_atb(self, operator):
        """ATB's operators are built by a library that is not here, so the stand-in runs in their place."""

        def run(*args):
            with torch._C.DisableTorchFunction():
                return operator(*map(_on_host, args))

        return run

    def _take_over(self, name):
        namespace, _, qualified = name.partition("::")
        short, _, overload = qualified.partition(".")
        if namespace not in self._libraries or short in _COMPLETE or short.endswith("_workspace"):
            return
        # The wheel has a few kernels without a schema.
        op = getattr(getattr(getattr(torch.ops, namespace), short, None), overload or "default", None)
        if op is not None and not op.is_view and torch.Tag.inplace_view not in op.tags:
            kernel = functools.partial(self._run, op, torch.library.get_kernel(op, _KEY))
            self._libraries[namespace].impl(op, torch.compiler.disable(kernel), _KEY, with_keyset=True)

    def _run(self, op, kernel, keys, *args, **kwargs):
        with self._lock, torch._C.DisableTorchFunction():
            launch = functools.partial(kernel.call_boxed, keys, *_with_tensors(op, args), **kwargs)
            if self._keeps_out.value:  # one kernel calls another
                return launch()
            if _reads_back(op, args):
                return self._through_the_host(op, args, kwargs)
            self._keeps_out.value = True
            try:
                results = launch()
            finally:
                self._keeps_out.value = False
            compute = functools.partial(self._compute, op, *tree_map(_on_host, (args, kwargs, results)))
            if self._capture is None:
                compute()
            else:
                self._check_card(op, (args, results))
                self._capture.launches.append(compute)
            return results

    def _through_the_host(self, op, args, kwargs):
        torch.npu.current_stream().synchronize()
        results = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        device = next(x.device for x in tree_leaves(args) if not x.is_cpu)
        return tree_map(lambda x: x.to(device) if isinstance(x, torch.Tensor) else x, results)

    def _compute(self, op, args, kwargs, results):
        with torch.autocast("cpu", enabled=False), _same_dropout(op, args, kwargs, results):
            if op._opname == "histc":  # which takes no integers on a CPU
                values = torch.histc(args[0].double(), *args[1:], **kwargs).to(results.dtype)
            elif op.namespace == "aten" and op._opname not in gradients.FORWARDS:
                values = op(*args, **kwargs)
            else:
                values = self._by_stand_in(op, args, kwargs)
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
            if isinstance(result, torch.Tensor) and isinstance(value, torch.Tensor) and value.numel():
                # ATen's floats may differ: an NPU has no float64, and keeps statistics in float32.
                is_free = op.namespace == "aten" and result.dtype == torch.float32
                assert result.shape == value.shape and (is_free or result.dtype == value.dtype), (
                    f"{op} gives {result.dtype} {list(result.shape)} on an NPU, "
                    f"but {value.dtype} {list(value.shape)} here"
                )
                if result.data_ptr() != value.data_ptr():
                    result.copy_(value)

    def _by_stand_in(self, op, args, kwargs):
        """The stand-in gets the required arguments in order, and by name the others that were changed."""
        given, required, options = _by_name(op, args, kwargs), [], {}
        for parameter in op._schema.arguments:
            value = given.get(parameter.name, parameter.default_value)
            if parameter.name in ("out", "workspace"):
                continue
            if not (parameter.has_default_value() or parameter.kwarg_only):
                required.append(value)
            elif isinstance(value, torch.Tensor) or value != parameter.default_value:
                options[parameter.name] = value
        if op._opname in gradients.FORWARDS:
            return gradients.of(op._opname, self.stand_in, *required, **options)
        if not hasattr(self.stand_in, op._opname):  # a compiler's functional form of an in-place operator
            return getattr(self.stand_in, op._opname + "_")(required[0].clone(), *required[1:], **options)
        return getattr(self.stand_in, op._opname)(*required, **options)

    def _check_card(self, op, values):
        for x in tree_leaves(values):
            if isinstance(x, torch.Tensor) and x.is_npu and x.device.index != self._capture.card:
                raise RuntimeError(
                    f"{op} runs on {x.device}, outside the capture on npu:{self._capture.card}"
                )

    def _record_graphs(self):
        graph_type = torch_npu.npu.NPUGraph
        begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

        def capture_begin(graph, *args, **kwargs):
            begin(graph, *args, **kwargs)
            graph.card, graph.launches, self._capture = torch.npu.current_device(), [], graph

        def capture_end(graph):
            self._capture = None
            end(graph)

        def run_again(graph):
            replay(graph)
            self.replays += 1
            with torch._C.DisableTorchFunction():
                for compute in graph.launches:
                    compute()

        graph_type.capture_begin, graph_type.capture_end, graph_type.replay = (
            capture_begin,
            capture_end,
            run_again,
        )
