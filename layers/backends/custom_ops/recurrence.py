"""A graph sees a cached recurrence as one operator, if spans on the host decide how long it runs."""

from collections.abc import Callable

import torch
from torch import Tensor

from layers.backends.ops import DeltaRuleCall, Paging

Kernel = Callable[[DeltaRuleCall], Tensor]


def opaque_in_graphs(name: str, kernel: Kernel) -> Kernel:
    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=("states",))
    def op(
        x: Tensor, gates: Tensor, key_heads: int, key_size: int, rings: list[Tensor], table: Tensor,
        lengths: Tensor, cu_seqlens: Tensor | None, states: Tensor, spans: Tensor,
    ) -> Tensor:  # fmt: skip
        paging = Paging(table, rings[0].shape[1], lengths, cu_seqlens)
        return kernel(
            DeltaRuleCall(x, gates, key_heads, key_size, (rings[0], rings[1]), paging, states, spans)
        )

    @op.register_fake
    def _(x: Tensor, gates: Tensor, key_heads: int, key_size: int, *others: object) -> Tensor:
        return x.new_empty(DeltaRuleCall(x, gates, key_heads, key_size).output_shape())

    def recur(call: DeltaRuleCall) -> Tensor:
        x, gates, key_heads, key_size, rings, paging, states, spans = call
        if rings is None or paging is None or not torch.compiler.is_compiling() or call.is_decode():
            return kernel(call)
        return op(
            x, gates, key_heads, key_size, list(rings), paging.table, paging.lengths, paging.cu_seqlens,
            states, spans,
        )  # fmt: skip

    return recur
