"""Native launches that repeat PyTorch's small operators, so that a replayed step need not leave C++."""

from typing import Any

import torch
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.native import DTYPES, strided

_aten = torch.ops.aten
_COPY = 0
# With the number of the `Operation` in csrc/elementwise.h.
_OPERATIONS = {
    _aten.clone.default: _COPY,
    _aten._to_copy.default: _COPY,
    _aten.add.Tensor: 1,
    _aten.mul.Tensor: 2,
    _aten.sigmoid.default: 3,
    _aten.silu.default: 4,
}


def launches_for(
    operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> list[Any] | None:
    """Launches that write `operator(*args, **kwargs)` into `result` again, or None if there are none."""
    if operator is _aten.cat.default:
        axis = args[1] if len(args) > 1 else 0
        sources = [source for source in args[0] if source.numel()]
        targets = result.split([source.shape[axis] for source in sources], axis)
        launches = [_launch(_COPY, [source], target) for source, target in zip(sources, targets, strict=True)]
    elif operator in _OPERATIONS and "alpha" not in kwargs and all(isinstance(x, Tensor) for x in args):
        launches = [_launch(_OPERATIONS[operator], list(args), result)]
    else:
        return None
    return None if None in launches else launches


def _launch(operation: int, inputs: list[Tensor], output: Tensor) -> Any:
    dtype, shape = inputs[0].dtype, (1,) * (4 - output.dim()) + output.shape
    if len(shape) > 4 or not output.numel() or any(x.dtype != dtype for x in inputs):
        return None
    first, second, output = (x.expand(shape) for x in (inputs[0], inputs[-1], output))
    steps = [1 if shape[3] == 1 else x.stride(3) for x in (first, second, output)]
    if native.refusal((*inputs, output)) or max(steps) > 1:
        return None
    return native.kernels.combine(
        operation=operation, dtype=DTYPES[dtype], output_dtype=DTYPES[output.dtype],
        first=strided(first), second=strided(second), output=strided(output), shape=list(shape),
        first_is_scalar=steps[0] == 0, second_is_scalar=steps[1] == 0,
    )  # fmt: skip
