"""These linear layers and norms take weights that are quantized, or in another dtype than the input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES
from layers.backends.ops import ActivationCall, HeadProductCall, LinearCall, NormCall, SinkhornCall
from layers.quantization.tensor import QuantizedTensor, expanded, expanded_rows, row_ranges


def normalize(call: NormCall) -> Tensor:
    return F.rms_norm(call.input, call.weight.shape, call.weight.to(call.input.dtype), call.epsilon)


def activate(call: ActivationCall) -> Tensor:
    return getattr(F, call.function)(call.input)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if isinstance(weight, QuantizedTensor):
        outputs = [
            _linear(
                x, expanded_rows(weight, x.dtype, start, stop), None if bias is None else bias[start:stop]
            )
            for start, stop in row_ranges(weight)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
    # Another library's tensor subclass may not know how to change its dtype.
    dtype = x.dtype if type(weight) in PLAIN_TYPES else weight.dtype
    output = F.linear(x.to(dtype), expanded(weight, dtype), None if bias is None else bias.to(dtype))
    return output if dtype == x.dtype else output.to(x.dtype)


def project(call: LinearCall) -> list[Tensor]:
    outputs = [_linear(call.input, *pair) for pair in zip(call.weights, call.biases, strict=True)]
    return [F.silu(outputs[0]) * outputs[1]] if call.gated else outputs


def multiply_heads(call: HeadProductCall) -> Tensor:
    x, (weight, first, rows, transposed) = call
    matrices = expanded(weight, x.dtype).unflatten(0, (x.shape[2], -1)).narrow(1, first, rows)
    return torch.einsum("bsnk,nkm->bsnm", x, matrices.mT if transposed else matrices)


def balance(call: SinkhornCall) -> Tensor:
    # With the tokens last, the many small sums run along whole vectors.
    matrix = call.logits.permute(2, 3, 0, 1).contiguous().softmax(dim=1) + call.epsilon
    for axis in [0, *[1, 0] * (call.rounds - 1)]:
        matrix = matrix / (matrix.sum(dim=axis, keepdim=True) + call.epsilon)
    return matrix.permute(2, 3, 0, 1).contiguous()
