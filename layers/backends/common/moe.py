"""Every MoE backend shares the sorting of tokens by expert, and one custom operator for graphs."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import needs_gradient
from layers.backends.ops import LinearCall, MoECall
from layers.quantization.tensor import put_together, taken_apart

Kernel = Callable[[MoECall], Tensor]


def gate_within(
    limit: float, gate: Tensor, up: Tensor, *, silu: Callable[[Tensor], Tensor] = F.silu
) -> Tensor:
    return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def weighted_sum(
    tokens: Tensor, weights: Tensor, chosen: Tensor, run: Callable[[int, Tensor], Tensor | None],
    even_if_idle: Iterable[int] = (),
) -> Tensor:  # fmt: skip
    """Sum `run(expert, its tokens)`, which is None for another rank's expert. This syncs on `chosen`."""
    experts, order = chosen.flatten().sort(stable=True)
    busy = zip(*torch.stack(experts.unique_consecutive(return_counts=True)).tolist(), strict=True)
    counts = dict(sorted({**dict.fromkeys(even_if_idle, 0), **dict(busy)}.items()))
    rows, sizes = order // chosen.shape[1], list(counts.values())
    shares = weights.flatten()[order, None].split(sizes)
    # The backward of each gather makes a gradient of the size of all tokens, so training gathers only once.
    gathered = tokens.index_select(0, rows).split(sizes) if needs_gradient(tokens) else None
    output = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, weights.dtype))
    for i, (number, own_rows) in enumerate(zip(counts, rows.split(sizes), strict=True)):
        result = run(number, tokens.index_select(0, own_rows) if gathered is None else gathered[i])
        if result is not None:
            output.index_add_(0, own_rows, result * shares[i])
    return output.to(tokens.dtype)


def one_by_one(call: MoECall, project: Callable[[LinearCall], list[Tensor]]) -> Tensor:
    held = {number: call.matrices[3 * i : 3 * i + 3] for i, number in enumerate(call.numbers)}

    def run(number: int, x: Tensor) -> Tensor | None:
        if number not in held:
            return None
        gate, up, down = held[number]
        outputs = project(LinearCall(x, [gate, up], [None, None], gated=call.limit is None))
        inner = outputs[0] if call.limit is None else gate_within(call.limit, *outputs)
        return project(LinearCall(inner, [down], [None]))[0]

    return weighted_sum(call.tokens, call.weights, call.chosen, run)


def opaque_in_graphs(name: str, kernel: Kernel) -> Kernel:
    """Make `kernel` one operator in a graph without gradients, since the data decides which experts run."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=())
    def op(
        tokens: Tensor, weights: Tensor, chosen: Tensor, numbers: list[int], limit: float | None,
        data: list[Tensor], extras: list[Tensor | None], formats: list[int],
    ) -> Tensor:  # fmt: skip
        matrices = put_together(data, extras, formats)
        return kernel(MoECall(tokens, weights, chosen, numbers, matrices, limit)).contiguous()

    @op.register_fake
    def _(tokens: Tensor, *others: object) -> Tensor:
        return tokens.new_empty(tokens.shape)

    def mix(call: MoECall) -> Tensor:
        if not torch.compiler.is_compiling():
            return kernel(call)
        return op(
            call.tokens, call.weights, call.chosen, call.numbers, call.limit, *taken_apart(call.matrices)
        )

    return mix
