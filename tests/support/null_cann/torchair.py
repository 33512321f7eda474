"""TorchAir converts a graph for CANN's graph engine, which is not here. So the graph's operators then run."""

import copy

import torch
import torchair
from torchair import _utils, npu_fx_compiler
from torchair._ge_concrete_graph import compat_ir, fx2ge_converter
from torchair.core import _backend


def converting_backend(monkeypatch):
    """Returns a backend for `torch.compile` that fails for an operator which TorchAir cannot convert."""
    monkeypatch.setattr(fx2ge_converter, "initialize_graph_engine", lambda options: None)
    monkeypatch.setattr(_backend, "TorchNpuGraph", lambda name: None)
    monkeypatch.setattr(compat_ir._torchair, "check_cann_compat", lambda *operator: "")
    # Both compilers register this, and TorchAir raises if `npugraph_ex` came first.
    if torch._C.DispatchKey.AutogradPrivateUse1 in torch.ops.aten.to.other.py_kernels:
        monkeypatch.setattr(_utils, "register_matmul_backward_decomp", lambda: None)
    convert = npu_fx_compiler._NpuFxCompiler.__call__

    def convert_then_run(compiler, graph, inputs):
        runnable = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # TorchAir's passes change it
        convert(compiler, graph, inputs)
        return runnable

    monkeypatch.setattr(npu_fx_compiler._NpuFxCompiler, "__call__", convert_then_run)
    return torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
