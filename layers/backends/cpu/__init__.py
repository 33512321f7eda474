"""The native CPU kernels take float32, bfloat16 or float16 tensors, and quantized weights."""

from layers.backends import ops
from layers.backends.cpu import activation, attention, linear, moe, recurrence, rotary, sparse_attention
from layers.backends.ops import Operator

OPERATORS: ops.Operators = {
    ops.RotaryCall: (Operator("native rotary", rotary.refusal, rotary.rotate),),
    ops.AttentionCall: (Operator("native attention", attention.refusal, attention.attend),),
    ops.StoreCall: (Operator("native store", attention.store_refusal, attention.store),),
    ops.NormCall: (Operator("native norm", linear.norm_refusal, linear.normalize),),
    ops.ActivationCall: (Operator("native activation", activation.refusal, activation.activate),),
    ops.LinearCall: (Operator("native linear", linear.refusal, linear.project),),
    ops.HeadProductCall: (Operator("native head product", linear.heads_refusal, linear.multiply_heads),),
    ops.SinkhornCall: (Operator("native Sinkhorn", linear.sinkhorn_refusal, linear.sinkhorn),),
    ops.RoutingCall: (Operator("native routing", moe.route_refusal, moe.route),),
    ops.MoECall: (Operator("native experts", moe.refusal, moe.run_experts),),
    ops.ConvolutionCall: (
        Operator("native convolution", recurrence.convolution_refusal, recurrence.convolve),
    ),
    ops.DeltaRuleCall: (Operator("native delta rule", recurrence.refusal, recurrence.recur),),
    ops.PlainDeltaRuleCall: (
        Operator("native delta rule", recurrence.plain_refusal, recurrence.recur_plain),
    ),
    ops.IndexerCall: (
        Operator("native selection", sparse_attention.indexer_refusal, sparse_attention.select_keys),
    ),
    ops.SparseAttentionCall: (
        Operator("native selected attention", sparse_attention.refusal, sparse_attention.attend),
    ),
}
