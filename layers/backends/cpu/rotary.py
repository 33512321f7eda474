"""The native rotation: looks up each token's row and turns query and key in one pass."""

import torch
from torch import Tensor

from layers.backends.calls import Rotation
from layers.backends.cpu import native
from layers.backends.rotation_op import operand_refusal, with_autograd


def refusal(call: Rotation) -> str | None:
    if call.covered:  # the table is the module's own, plain float32, on the device of the operands
        return native.refusal(call[:2], differentiable=True) or operand_refusal(call)
    if call.positions is not None:
        return "the positions are not known to lie in the table"
    return native.refusal((call.query, call.key, call.cos, call.sin), differentiable=True) or operand_refusal(
        call
    )


def _launch(call: Rotation) -> tuple[Tensor, Tensor | None]:
    query, key, head_size, interleaved, inplace, cos, sin, positions, _, _ = call
    if positions is None:
        cos, sin = cos.float().contiguous(), sin.float().contiguous()
        angles, lookup = cos.shape[:-1], None
    else:
        positions = positions.contiguous()
        angles, lookup = positions.shape, positions.data_ptr()
    axes, tokens = len(angles), angles[-1]
    batch = query.shape[0] if axes == 2 else 1

    arguments: list[int | tuple[int, ...]] = []
    inputs, outputs = [], []
    for operand in (query,) if key is None else (query, key):
        operand, strides = native.adjacent_channels(operand)
        output = operand if inplace else torch.empty_like(operand, memory_format=torch.contiguous_format)
        head_stride = strides[axes] if len(strides) > axes + 1 else head_size
        heads = operand.numel() // (batch * tokens * head_size)
        arguments += (
            operand.data_ptr(),
            (strides[0], strides[axes - 1], head_stride),
            output.data_ptr(),
            heads,
        )
        inputs.append(operand)
        outputs.append(output)

    native.launch(
        native.kernels.rotate, native.DTYPES[query.dtype], cos.data_ptr(), sin.data_ptr(), lookup,
        batch, tokens, tokens if angles[0] == batch else 0, head_size, cos.shape[-1], interleaved,
        torch.get_num_threads(), *arguments,
    )  # fmt: skip
    return outputs[0], None if key is None else outputs[1]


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
    native.launch(
        native.kernels.rotate, native.DTYPES[dtype], cos.data_ptr() + offset, sin.data_ptr() + offset, None,
        1, 1, 0, head_size, rotary_dim, interleaved, 1,
        query.data_ptr(), strides, turned_query.data_ptr(), query_heads,
        key.data_ptr(), strides, turned_key.data_ptr(), key_heads,
    )  # fmt: skip
    return turned_query, turned_key
