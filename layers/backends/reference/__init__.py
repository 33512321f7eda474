"""Plain PyTorch for every operation: any device, dtype and option, with gradients."""

from layers.backends.calls import (
    Attention,
    Call,
    Normalization,
    Operator,
    Operators,
    Projection,
    Rotation,
    Store,
)
from layers.backends.reference import attention, linear, rotary


def _accept(call: Call) -> None:
    return None


OPERATORS: Operators = {
    Rotation: (Operator("reference", _accept, rotary.rotate),),
    Attention: (Operator("reference", _accept, attention.attend),),
    Store: (Operator("reference", _accept, attention.store),),
    Normalization: (Operator("reference", _accept, linear.normalize),),
    Projection: (Operator("reference", _accept, linear.project),),
}
