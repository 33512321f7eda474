"""This kernel looks up each token's cos and sin, and rotates query and key in one pass."""

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers._support.torch_state import storage_refusal
from layers.backends.cpu import native
from layers.backends.cpu.native import kernels
from layers.backends.custom_ops.rotary import operand_refusal, with_autograd
from layers.backends.ops import RotaryCall


def refusal(call: RotaryCall) -> str | None:
    if call.positions is not None and not call.covered:
        return "the positions are not known to lie in the table"
    # A table that covers them is the module's own: plain float32, on the device of the operands.
    tensors = call[:2] if call.covered else (call.query, call.key, call.cos, call.sin)
    reason = native.refusal(tensors, differentiable=True)
    return reason or storage_refusal(call.positions) or operand_refusal(call)


def _launch(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    query, key, head_size, interleaved, inplace, cos, sin, positions, _, _ = call
    if positions is None:
        cos, sin = cos.float().contiguous(), sin.float().contiguous()
    else:
        positions = positions.contiguous()
    query, key = kernels.adjacent_channels(query), kernels.adjacent_channels(key)
    query_output = None if inplace else new_result(query, query.shape)
    key_output = None if inplace or key is None else new_result(key, key.shape)
    native.run(kernels.rotate(
        token_axes=call.token_axes(), head_size=head_size, query=query, query_output=query_output,
        key=key, key_output=key_output, positions=positions, cos=cos, sin=sin, interleaved=interleaved,
        threads=torch.get_num_threads(),
    ))  # fmt: skip
    return (query, key) if query_output is None else (query_output, key_output)


rotate = with_autograd("rotate_cpu", _launch)


def rotate_token(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, row: int, head_size: int, interleaved: bool
) -> tuple[Tensor, Tensor] | None:
    """Rotate one contiguous token by a `row` of the table, or return None for a call that needs `rotate`.

    The kernel takes half a microsecond on such a call, so its cost is the Python around it.
    """
    if (
        native.refusal((query, key))
        or key.dtype != query.dtype
        or not (query.is_contiguous() and key.is_contiguous() and query.numel() and key.numel())
    ):
        return None
    rotated_query, rotated_key = torch.empty_like(query), torch.empty_like(key)
    native.run(kernels.rotate(
        token_axes=0, head_size=head_size, query=query, query_output=rotated_query, key=key,
        key_output=rotated_key, first_row=row, cos=cos, sin=sin, interleaved=interleaved, threads=1,
    ))  # fmt: skip
    return rotated_query, rotated_key
