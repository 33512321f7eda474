"""Native CPU kernels: float32 arithmetic over float32, bfloat16 or float16 storage."""

from layers.backends import ops
from layers.backends.cpu import attention, linear, moe, recurrence, rotary, sparse_attention
from layers.backends.ops import Operator

OPERATORS: ops.Operators = {
    ops.Rotation: (Operator("native rotary", rotary.refusal, rotary.rotate),),
    ops.Attention: (Operator("native attention", attention.refusal, attention.attend),),
    ops.Store: (Operator("native store", attention.store_refusal, attention.store),),
    ops.Normalization: (Operator("native norm", linear.norm_refusal, linear.normalize),),
    ops.Projection: (Operator("native linear", linear.refusal, linear.project),),
    ops.HeadProduct: (Operator("native head product", linear.heads_refusal, linear.multiply_heads),),
    ops.Balancing: (Operator("native balancing", linear.balancing_refusal, linear.balance),),
    ops.Routing: (Operator("native routing", moe.route_refusal, moe.route),),
    ops.Mixture: (Operator("native experts", moe.refusal, moe.mix),),
    ops.Convolution: (Operator("native convolution", recurrence.convolution_refusal, recurrence.convolve),),
    ops.Recurrence: (Operator("native delta rule", recurrence.refusal, recurrence.recur),),
    ops.Selection: (
        Operator("native selection", sparse_attention.selection_refusal, sparse_attention.select),
    ),
    ops.SelectedAttention: (
        Operator("native selected attention", sparse_attention.refusal, sparse_attention.attend),
    ),
}
