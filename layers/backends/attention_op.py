"""Shows an attention kernel to `torch.compile` as one operator, so that one graph serves every length."""

from collections.abc import Callable

import torch
from torch import Tensor

from layers.backends.calls import Attention, Kept, Keys, Paging

Kernel = Callable[[Attention], Tensor]


def opaque_in_graphs(name: str, kernel: Kernel) -> Kernel:
    """For inference without dropout. Outside a graph, `kernel` is called directly."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=())
    def op(
        query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, paging: list[Tensor],
        kept: list[Tensor], window: int | None, causal: bool, scale: float, softcap: float | None,
        sinks: Tensor | None, kept_query: Tensor | None, bounds: Tensor | None,
    ) -> Tensor:  # fmt: skip
        pages = Paging(paging[0], key.shape[1], *paging[1:]) if paging else None  # type: ignore[arg-type]
        keys = Keys(key, value, mask, pages, Kept(*kept) if kept else None)
        call = Attention(query, keys, window, causal, scale, softcap, 0.0, sinks, kept_query, bounds)
        return kernel(call).contiguous()

    @op.register_fake
    def _(query: Tensor, key: Tensor, value: Tensor, *options: object) -> Tensor:
        return query.new_empty((*query.shape[:3], value.shape[3]))

    def attend(call: Attention) -> Tensor:
        if not torch.compiler.is_compiling():
            return kernel(call)
        key, value, mask, paging, kept = call.keys
        parts = () if paging is None else (paging.table, paging.lengths, paging.totals), kept or ()
        lists = [[tensor for tensor in part if tensor is not None] for part in parts]
        return op(
            call.query, key, value, mask, *lists, call.window, call.causal, call.scale, call.softcap,
            call.sinks, call.kept_query, call.bounds,
        )  # fmt: skip

    return attend
