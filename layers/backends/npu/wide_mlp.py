"""For a few tokens, experts of any format run side by side as one wide MLP, so nothing waits for the host.

The MLP has an expert for each choice, or all experts if those are fewer. Every token goes through all of it,
and its share of an expert that it did not choose is zero. That costs little while reading the weights takes
longer than multiplying.
"""

import torch
from torch import Tensor

from layers.backends import reference
from layers.backends.common.moe import opaque_in_graphs
from layers.backends.npu import linear
from layers.backends.ops import LinearCall, MoECall
from layers.backends.vendor import grouped_moe, stacks
from layers.backends.vendor.grouped_moe import DOWN, GATE, UP
from layers.quantization.formats import BITS
from layers.quantization.tensor import QuantizedTensor, expanded

_MOST_TOKENS = 256
_WIDEST = 2**15  # inner channels in one pass, which bounds its copy of the weights


def refusal(call: MoECall) -> str | None:
    if reason := grouped_moe.call_refusal(call):
        return reason
    if torch.compiler.is_compiling():  # a graph may not wait, whatever the alternative costs
        return None
    if len(call.tokens) > _MOST_TOKENS:
        return f"it pays for up to {_MOST_TOKENS} tokens"
    return None if grouped_moe.stacks_of(call) else "each projection's weights must be alike, in one tensor"


def _one_above_another(like: Tensor, stack: stacks.Stack, dtype: torch.dtype) -> Tensor:
    """Return the weights of `stack` as `[experts * rows, columns]`. Each has the format of `like`."""
    if not isinstance(like, QuantizedTensor):
        return stack["data"].flatten(0, 1)
    (rows, columns), codes, order = like.shape, stack["codes"], stack.get("order")
    blocks = torch.arange(rows, device=codes.device) // like.block_rows

    def by_row(part: Tensor) -> Tensor:
        return (part if like.block_rows == 1 else part.index_select(1, blocks)).flatten(0, 1)

    matrix = QuantizedTensor(
        codes.flatten(0, 1), by_row(stack["scales"]), by_row(stack["zeros"]) if "zeros" in stack else None,
        None, like.code, 1, like.group, columns if order is None else order.shape[1],
    )  # fmt: skip
    if order is None:
        return matrix
    # Each expert has its columns in an order of its own, so they cannot share an input as codes.
    values = expanded(matrix, dtype).unflatten(0, (-1, rows))
    natural = values.new_empty(len(values), rows, columns + 1).scatter(
        2, order[:, None].expand_as(values), values
    )
    return natural[..., :columns].flatten(0, 1)


def _side_by_side(matrix: Tensor, experts: int, dtype: torch.dtype) -> Tensor:
    """Rearrange `[experts * rows, columns]` as `[rows, experts * columns]`."""

    def moved(x: Tensor) -> Tensor:
        return x.unflatten(0, (experts, -1)).transpose(0, 1).flatten(1).contiguous()

    if not isinstance(matrix, QuantizedTensor):
        return moved(matrix)
    columns = matrix.shape[1]
    group = min(matrix.group, columns)
    if columns % group or columns * BITS[matrix.code] != 8 * matrix.codes.shape[1]:  # a group or a run is cut
        return moved(expanded(matrix, dtype))
    zeros = None if matrix.zeros is None else moved(matrix.zeros)
    return QuantizedTensor(
        moved(matrix.codes), moved(matrix.scales), zeros, None, matrix.code, 1, group, experts * columns
    )


def _project(x: Tensor, weight: Tensor) -> Tensor:
    call = LinearCall(x, [weight], [None])
    return (reference.linear if linear.refusal(call) else linear).project(call)[0]


def _through(call: MoECall, picked: list[stacks.Stack], shares: Tensor) -> Tensor:
    """Run the tokens through the `picked` experts, and sum the results by `shares`, `[T, experts]`."""
    x = call.tokens
    matrices = [_one_above_another(call.matrices[i], picked[i], x.dtype) for i in range(3)]
    inner = grouped_moe.gated(call, _project(x, matrices[GATE]), _project(x, matrices[UP]))
    shares = shares[..., None]
    # An expert that was not chosen may overflow, and zero times infinity is NaN.
    inner = (inner.unflatten(1, (shares.shape[1], -1)) * shares).where(shares != 0, 0)
    return _project(inner.flatten(1).to(x.dtype), _side_by_side(matrices[DOWN], shares.shape[1], x.dtype))


def _mix(call: MoECall) -> Tensor:
    held = grouped_moe.stacks_of(call)
    if held is None:  # a graph could not see this when it chose the operator
        if not all(stacks.are_alike(call.matrices[i::3]) for i in range(3)):
            return reference.moe.mix(call)
        held = [stacks.copied(call.matrices[i::3]) for i in range(3)]
    matches, tokens = grouped_moe.matches(call.chosen, call.numbers), len(call.tokens)
    if len(matches) < len(call.numbers):
        experts = matches.float().argmax(dim=1)
        owners = torch.arange(tokens, device=matches.device)
        own = owners[:, None] == owners[:, None].expand_as(call.chosen).flatten()
        shares = call.weights.flatten().where(own & matches.any(dim=1), 0)
    else:
        experts = None
        shares = call.weights[..., None].where(matches.unflatten(0, (tokens, -1)), 0).sum(dim=1)
    step, sums = max(1, _WIDEST // len(call.matrices[GATE])), []
    for start in range(0, shares.shape[1], step):
        some = slice(start, start + step)
        picked = [
            {
                name: x[some] if experts is None else x.index_select(0, experts[some])
                for name, x in stack.items()
            }
            for stack in held
        ]
        sums.append(_through(call, picked, shares[:, some]))
    return grouped_moe.total(sums, call.tokens.dtype)


mix = opaque_in_graphs("mix_wide", _mix)
