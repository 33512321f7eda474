"""CUDA uses Triton kernels for rotation, decode and small weights, and PyTorch's own for prefill."""

from layers.backends import ops
from layers.backends.cuda import delta, flex, grouped, linear, moe, paged, rotary, varlen
from layers.backends.ops import Operator
from layers.backends.vendor.split_batches import with_split_batches

OPERATORS: ops.Operators = {
    ops.RotaryCall: (Operator("triton rotary", rotary.refusal, rotary.rotate),),
    ops.AttentionCall: with_split_batches(
        Operator("triton paged attention", paged.refusal, paged.attend),
        Operator("varlen_attn", varlen.refusal, varlen.attend),
        Operator("flex_attention", flex.refusal, flex.attend),
    ),
    ops.LinearCall: (Operator("triton product", linear.refusal, linear.project),),
    ops.HeadProductCall: (Operator("triton expansion", linear.heads_refusal, linear.multiply_heads),),
    ops.MoECall: (
        Operator("grouped_mm", grouped.refusal, grouped.mix),
        Operator("triton experts", moe.refusal, moe.mix),
    ),
    ops.DeltaRuleCall: (Operator("fla-core", delta.refusal, delta.recur),),
    ops.PlainDeltaRuleCall: (Operator("fla-core", delta.plain_refusal, delta.recur_plain),),
}
