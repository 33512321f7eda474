"""Native CPU kernels: float32 arithmetic over float32, bfloat16 or float16 storage."""

from layers.backends.calls import Attention, Normalization, Operator, Operators, Projection, Rotation, Store
from layers.backends.cpu import attention, linear, rotary

OPERATORS: Operators = {
    Rotation: (Operator("native rotary", rotary.refusal, rotary.rotate),),
    Attention: (Operator("native attention", attention.refusal, attention.attend),),
    Store: (Operator("native store", attention.store_refusal, attention.store),),
    Normalization: (Operator("native norm", linear.norm_refusal, linear.normalize),),
    Projection: (Operator("native linear", linear.refusal, linear.project),),
}
