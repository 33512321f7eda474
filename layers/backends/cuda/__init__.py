"""CUDA: a Triton kernel for the rotation, and PyTorch's own fused kernels for attention."""

from layers.backends.calls import Attention, Operator, Operators, Rotation
from layers.backends.cuda import attention, flex, rotary

OPERATORS: Operators = {
    Rotation: (Operator("triton rotary", rotary.refusal, rotary.rotate),),
    Attention: (
        Operator("scaled_dot_product_attention", attention.decode_refusal, attention.decode),
        Operator("varlen_attn", attention.varlen_refusal, attention.varlen),
        Operator("flex_attention", flex.refusal, flex.attend),
    ),
}
