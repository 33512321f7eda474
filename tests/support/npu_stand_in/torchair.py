"""TorchAir's graph compiler, which needs a converter for every operator in a graph."""

import importlib.machinery
import types
from pathlib import Path

import torch
from torch._dynamo.backends.common import aot_autograd

# Of the ATen operators whose converter in torch_npu 2.13.0 does more than raise, those of use to a decoder.
# Not among them: index_put, index_copy, _assert_async, all.dim, amax, sort.stable and SDPA.
_CONVERTED = """
    _safe_softmax _softmax _to_copy _unsafe_view abs add.Scalar add.Tensor addmm alias all any any.dim
    arange arange.start arange.start_step argmax as_strided bitwise_and.Tensor bitwise_not
    bitwise_or.Tensor bmm cat clamp clamp.Tensor clamp_min clone constant_pad_nd copy copy_ cos cumsum
    detach div.Scalar div.Tensor div.Tensor_mode embedding empty.memory_format eq.Scalar eq.Tensor exp
    expand floor_divide full full_like gather ge.Scalar ge.Tensor gt.Scalar gt.Tensor index.Tensor
    index_select le.Scalar le.Tensor lift_fresh_copy log logical_and logical_not logical_or logsumexp
    lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor max max.dim maximum mean mean.dim minimum mm
    mul.Scalar mul.Tensor ne.Scalar ne.Tensor neg new_empty new_full new_ones new_zeros ones ones_like
    permute pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal remainder.Scalar
    remainder.Scalar_Tensor remainder.Tensor repeat rsqrt rsub.Scalar rsub.Tensor scalar_tensor
    scatter.src scatter.value searchsorted.Tensor select.int select_scatter sigmoid silu sin slice.Tensor
    slice_scatter sort split.Tensor split_with_sizes sqrt squeeze squeeze.dim stack sub.Tensor sum
    sum.dim_IntList t tanh topk transpose.int triu unbind.int unsqueeze view view.dtype where.self zeros
    zeros_like
"""
CONVERTED = {f"aten.{name}" if "." in name else f"aten.{name}.default" for name in _CONVERTED.split()}
_HERE = str(Path(__file__).parent)


def _convert(graph, inputs):
    """The work of the stand-in's own operators is theirs, and each of them knows whether it may be here."""
    operators = {
        str(node.target)
        for node in graph.graph.nodes
        if isinstance(node.target, torch._ops.OperatorBase) and _HERE not in (node.stack_trace or "")
    }
    if lacking := operators - CONVERTED:
        raise NotImplementedError(f"TorchAir has no converter for {sorted(lacking)}")
    module.graphs.append(graph)
    return graph


module = types.ModuleType("torchair")
module.__spec__ = importlib.machinery.ModuleSpec("torchair", None)
module.graphs = []
module.CompilerConfig = types.SimpleNamespace
module.get_npu_backend = lambda *, compiler_config: aot_autograd(
    fw_compiler=_convert, keep_inference_input_mutations=True
)
