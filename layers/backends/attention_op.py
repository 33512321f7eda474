"""Shows an attention kernel to `torch.compile` as one operator, so that one graph serves every length."""

from collections.abc import Callable

import torch
from torch import Tensor

from layers.backends.calls import Attention, Kept, Keys

Kernel = Callable[[Attention], Tensor]


def opaque_in_graphs(name: str, kernel: Kernel) -> Kernel:
    """For inference without dropout. Outside a graph, `kernel` is called directly."""

    @torch.library.custom_op(f"ropewalk::{name}", mutates_args=())
    def op(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        length: Tensor,
        kept: list[Tensor],
        window: int | None,
        causal: bool,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        kept_query: Tensor | None,
        bounds: list[int] | None,
    ) -> Tensor:
        # A step that overflows its cache leaves the length behind, and may get here before its assertion.
        keys = Keys(key, value, mask, max(int(length), query.shape[1]), Kept(*kept) if kept else None)
        return kernel(
            Attention(query, keys, window, causal, scale, softcap, 0.0, sinks, kept_query, bounds)
        ).contiguous()

    @op.register_fake
    def _(query: Tensor, key: Tensor, value: Tensor, *options: object) -> Tensor:
        return query.new_empty((*query.shape[:3], value.shape[3]))

    def attend(call: Attention) -> Tensor:
        if not torch.compiler.is_compiling():
            return kernel(call)
        (
            query,
            (key, value, mask, length, kept, _),
            window,
            causal,
            scale,
            softcap,
            _,
            sinks,
            kept_query,
            bounds,
        ) = call
        counter = length if isinstance(length, Tensor) else torch.full((), length, device="cpu")
        return op(
            query,
            key,
            value,
            mask,
            counter,
            list(kept or ()),
            window,
            causal,
            scale,
            softcap,
            sinks,
            kept_query,
            bounds,
        )

    return attend
