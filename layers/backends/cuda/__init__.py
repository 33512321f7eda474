"""CUDA uses Triton kernels for rotation and decode, and PyTorch's own for prefill and experts."""

from layers.backends.cuda import flex, moe, paged, rotary, sdpa, varlen
from layers.backends.ops import AttentionCall, MoECall, Operator, Operators, RotaryCall
from layers.backends.vendor.split_batches import with_split_batches

OPERATORS: Operators = {
    RotaryCall: (Operator("triton rotary", rotary.refusal, rotary.rotate),),
    AttentionCall: with_split_batches(
        Operator("triton paged attention", paged.refusal, paged.attend),
        Operator("varlen_attn with a block table", varlen.paged_refusal, varlen.attend_pages),
        Operator("scaled_dot_product_attention", sdpa.refusal, sdpa.attend),
        Operator("varlen_attn", varlen.refusal, varlen.attend),
        Operator("flex_attention", flex.refusal, flex.attend),
    ),
    MoECall: (
        Operator("grouped_mm", moe.grouped_refusal, moe.mix_grouped),
        Operator("bmm over the chosen experts", moe.gathered_refusal, moe.mix_gathered),
    ),
}
