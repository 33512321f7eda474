"""Native CPU kernels: float32 arithmetic over float32, bfloat16 or float16 storage."""

from layers.backends import calls
from layers.backends.calls import Operator
from layers.backends.cpu import attention, experts, linear, recurrence, rotary, selection

OPERATORS: calls.Operators = {
    calls.Rotation: (Operator("native rotary", rotary.refusal, rotary.rotate),),
    calls.Attention: (Operator("native attention", attention.refusal, attention.attend),),
    calls.Store: (Operator("native store", attention.store_refusal, attention.store),),
    calls.Normalization: (Operator("native norm", linear.norm_refusal, linear.normalize),),
    calls.Projection: (Operator("native linear", linear.refusal, linear.project),),
    calls.HeadProduct: (Operator("native head product", linear.heads_refusal, linear.multiply_heads),),
    calls.Balancing: (Operator("native balancing", linear.balancing_refusal, linear.balance),),
    calls.Routing: (Operator("native routing", experts.route_refusal, experts.route),),
    calls.Mixture: (Operator("native experts", experts.refusal, experts.mix),),
    calls.Convolution: (Operator("native convolution", recurrence.convolution_refusal, recurrence.convolve),),
    calls.Recurrence: (Operator("native delta rule", recurrence.refusal, recurrence.recur),),
    calls.Selection: (Operator("native selection", selection.selection_refusal, selection.select),),
    calls.SelectedAttention: (Operator("native selected attention", selection.refusal, selection.attend),),
}
