"""These launches repeat PyTorch's small operators, so that a replayed step need not leave C++."""

from typing import Any

import torch
from torch import Tensor

from layers.backends.cpu import native

_aten = torch.ops.aten
_OPERATIONS = {
    _aten.clone.default: "copy",
    _aten._to_copy.default: "copy",
    _aten.add.Tensor: "add",
    _aten.mul.Tensor: "multiply",
    _aten.sigmoid.default: "sigmoid",
    _aten.silu.default: "silu",
}


def launches_for(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[Any] | None:
    """Return launches that write `operator(*args, **kwargs)` into `result` again, or else None."""
    if operator is _aten.cat.default:
        axis = args[1] if len(args) > 1 else 0
        sources = [source for source in args[0] if source.numel()]
        targets = result.split([source.shape[axis] for source in sources], axis)
        launches = [
            _launch("copy", [source], target) for source, target in zip(sources, targets, strict=True)
        ]
    elif operator in _OPERATIONS and "alpha" not in kwargs and all(isinstance(x, Tensor) for x in args):
        launches = [_launch(_OPERATIONS[operator], list(args), result)]
    else:
        return None
    return None if None in launches else launches


def _launch(operation: str, inputs: list[Tensor], output: Tensor) -> Any:
    dtype, shape = inputs[0].dtype, (1,) * (4 - output.dim()) + output.shape
    if len(shape) > 4 or not output.numel() or any(x.dtype != dtype for x in inputs):
        return None
    first, second, output = (x.expand(shape) for x in (inputs[0], inputs[-1], output))
    strided = shape[3] > 1 and (first.stride(3) > 1 or second.stride(3) > 1 or output.stride(3) != 1)
    if strided or native.refusal((*inputs, output)):
        return None
    return native.kernels.combine(
        operation=operation, output=output, first=first, second=second, threads=torch.get_num_threads()
    )
