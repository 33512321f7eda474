"""This kernel applies an activation, and gives a value the same bits wherever it lies in a tensor.

PyTorch's kernels round differently after the last whole vector, so a token's bits would depend on the other
tokens of its step. Inputs that are rounded to int8 magnify that, and a draft could then change an answer.
"""

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers.backends.cpu import native
from layers.backends.cpu.native import kernels
from layers.backends.ops import ActivationCall


def refusal(call: ActivationCall) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler fuses it with its neighbours"
    if reason := native.refusal(call[:1]):
        return reason
    if not 1 <= call.input.dim() <= 4:
        return f"it takes 1 to 4 axes, not {call.input.dim()}"
    return "the input is empty" if call.input.numel() == 0 else None


def activate(call: ActivationCall) -> Tensor:
    output, leading = new_result(call.input, call.input.shape), (None,) * (4 - call.input.dim())
    x = kernels.adjacent_channels(call.input)[leading]
    native.run(kernels.combine(
        operation=call.function, output=output[leading], first=x, second=x, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output
