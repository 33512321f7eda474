"""Linear layers and the RMS norm, over weights that may be stored in another dtype than the input."""

import torch.nn.functional as F
from torch import Tensor

from layers.backends.calls import Normalization, Projection


def normalize(call: Normalization) -> Tensor:
    return F.rms_norm(call.input, call.weight.shape, call.weight.to(call.input.dtype), call.epsilon)


def project(call: Projection) -> list[Tensor]:
    x = call.input
    if call.norm_weight is not None:
        x = normalize(Normalization(x, call.norm_weight, call.epsilon))
    outputs = [
        F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
        for weight, bias in zip(call.weights, call.biases, strict=True)
    ]
    if call.gated:
        outputs = [F.silu(outputs[0]) * outputs[1]]
    return outputs if call.residual is None else [call.residual + outputs[0]]
