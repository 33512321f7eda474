"""The native rotation: looks up each token's row and turns query and key in one pass."""

from typing import Any

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers._support.torch_state import storage_refusal
from layers.backends.cpu import native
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
        angles, lookup = cos.shape[:-1], None
    else:
        positions = positions.contiguous()
        angles, lookup = positions.shape, positions.data_ptr()
    axes, tokens = len(angles), angles[-1]
    batch = query.shape[0] if axes == 2 else 1

    def prepare(operand: Tensor) -> tuple[Tensor, Any, Tensor, int]:
        """The input, also as the kernel takes it; the output; and the number of heads."""
        operand = native.adjacent_channels(operand)
        strides = operand.stride()
        by_head = strides[0], strides[axes - 1], strides[axes] if len(strides) > axes + 1 else head_size
        output = operand if inplace else new_result(operand, operand.shape)
        return operand, (operand.data_ptr(), by_head), output, operand.numel() // (batch * tokens * head_size)

    query, query_input, query_output, query_heads = prepare(query)
    key, key_input, key_output, key_heads = (None, None, None, 0) if key is None else prepare(key)
    native.run(native.kernels.rotate(
        dtype=native.DTYPES[query.dtype],
        query=query_input, query_output=query_output.data_ptr(), query_heads=query_heads,
        key=key_input, key_output=native.address(key_output), key_heads=key_heads,
        cos=cos.data_ptr(), sin=sin.data_ptr(), positions=lookup,
        batch=batch, tokens=tokens, rows_per_batch=tokens if angles[0] == batch else 0,
        head_size=head_size, rotary_dim=cos.shape[-1], interleaved=interleaved,
        threads=torch.get_num_threads(),
    ))  # fmt: skip
    return query_output, key_output


rotate = with_autograd("rotate_cpu", _launch)


def rotate_token(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, row: int, head_size: int, interleaved: bool
) -> tuple[Tensor, Tensor] | None:
    """`rotate` for one contiguous token at a `row` of the table, or None for a call that needs more.

    The kernel takes half a microsecond on such a call, so its cost is the Python around it.
    """
    dtype = query.dtype
    if (
        native.refusal((query, key))
        or key.dtype != dtype
        or not (query.is_contiguous() and key.is_contiguous())
    ):
        return None
    query_heads, key_heads = query.numel() // head_size, key.numel() // head_size
    if not (query_heads and key_heads):
        return None
    turned_query, turned_key = torch.empty_like(query), torch.empty_like(key)
    rotary_dim, strides = cos.shape[1], (0, 0, head_size)
    offset = 4 * row * rotary_dim
    native.run(native.kernels.rotate(
        dtype=native.DTYPES[dtype],
        query=(query.data_ptr(), strides), query_output=turned_query.data_ptr(), query_heads=query_heads,
        key=(key.data_ptr(), strides), key_output=turned_key.data_ptr(), key_heads=key_heads,
        cos=cos.data_ptr() + offset, sin=sin.data_ptr() + offset, positions=None,
        batch=1, tokens=1, rows_per_batch=0,
        head_size=head_size, rotary_dim=rotary_dim, interleaved=interleaved, threads=1,
    ))  # fmt: skip
    return turned_query, turned_key
