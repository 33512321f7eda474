"""Linear layers and the RMS norm, over weights that may be stored in another dtype than the input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends.calls import Balancing, HeadProduct, Normalization, Projection
from layers.tracing import PLAIN_TYPES


def normalize(call: Normalization) -> Tensor:
    return F.rms_norm(call.input, call.weight.shape, call.weight.to(call.input.dtype), call.epsilon)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A tensor subclass, such as a quantized weight, may not know how to change its dtype.
    dtype = x.dtype if type(weight) in PLAIN_TYPES else weight.dtype
    weight = weight if weight.dtype == dtype else weight.to(dtype)
    output = F.linear(x.to(dtype), weight, None if bias is None else bias.to(dtype))
    return output if dtype == x.dtype else output.to(x.dtype)


def project(call: Projection) -> list[Tensor]:
    outputs = [_linear(call.input, *pair) for pair in zip(call.weights, call.biases, strict=True)]
    return [F.silu(outputs[0]) * outputs[1]] if call.gated else outputs


def multiply_heads(call: HeadProduct) -> Tensor:
    return torch.einsum("bsnk,nkm->bsnm", call.input, call.weight.to(call.input.dtype))


def balance(call: Balancing) -> Tensor:
    # With the tokens last, the many small sums run along whole vectors.
    matrix = call.logits.permute(2, 3, 0, 1).contiguous().softmax(dim=1) + call.epsilon
    for axis in [0, *[1, 0] * (call.rounds - 1)]:
        matrix = matrix / (matrix.sum(dim=axis, keepdim=True) + call.epsilon)
    return matrix.permute(2, 3, 0, 1).contiguous()
