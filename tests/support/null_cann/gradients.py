"""The backward operators that only an NPU has, as the gradients of their forward operators."""

import torch

from layers._support.torch_state import with_gradients

# Each takes the stand-in and the operator's arguments. It gives the forward function, its inputs, and the
# gradient of its output.


def _matmul(_, gradient, first, second, needed):
    return torch.matmul, (first, second), gradient


def _repeat_interleave(_, gradient, x, repeats, dim=None):
    return lambda x: x.repeat_interleave(repeats, dim), (x,), gradient


def _rms_norm(npu, gradient, x, gamma, inverse):
    # The operator is not told the epsilon, but the inverse holds it.
    epsilon = inverse.double() ** -2 - x.double().square().mean(dim=-1, keepdim=True)

    def forward(x, wide_gamma):
        return npu.npu_rms_norm(x, wide_gamma.to(x.dtype), epsilon.float())[0]

    return forward, (x, gamma.float()), gradient


def _rotary_mul(npu, gradient, x, cos, sin, rotary_mode="half"):
    return lambda *inputs: npu.npu_rotary_mul(*inputs, rotary_mode), (x, cos, sin), gradient


def _fusion_attention(npu, query, key, value, gradient, heads, layout, scale_value=1.0, **options):
    saved = "softmax_max", "softmax_sum", "softmax_in", "attention_in", "seed", "offset", "numels"
    options = {name: x for name, x in options.items() if name not in saved}

    def forward(*inputs):
        return npu.npu_fusion_attention(*inputs, heads, layout, scale=scale_value, **options)[0]

    return forward, (query, key, value), gradient


FORWARDS = {
    "matmul_backward": _matmul,
    "repeat_interleave_backward_int": _repeat_interleave,
    "npu_rms_norm_backward": _rms_norm,
    "npu_rotary_mul_backward": _rotary_mul,
    "npu_fusion_attention_grad": _fusion_attention,
}


def of(name, *arguments, **options):
    forward, inputs, gradient = FORWARDS[name](*arguments, **options)
    with with_gradients():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, gradient)
