"""CUDA: Triton kernels for the rotation and for decoding, and PyTorch's own for prefill and experts."""

from layers.backends.calls import Attention, Mixture, Operator, Operators, Rotation
from layers.backends.cuda import decode, experts, flex, paged, rotary, varlen
from layers.backends.runs import then_in_runs

OPERATORS: Operators = {
    Rotation: (Operator("triton rotary", rotary.refusal, rotary.rotate),),
    Attention: then_in_runs(
        Operator("triton paged attention", paged.refusal, paged.attend),
        Operator("varlen_attn with a block table", varlen.paged_refusal, varlen.attend_pages),
        Operator("scaled_dot_product_attention", decode.refusal, decode.attend),
        Operator("varlen_attn", varlen.refusal, varlen.attend),
        Operator("flex_attention", flex.refusal, flex.attend),
    ),
    Mixture: (
        Operator("grouped_mm", experts.grouped_refusal, experts.mix_grouped),
        Operator("bmm over the chosen experts", experts.gathered_refusal, experts.mix_gathered),
    ),
}
