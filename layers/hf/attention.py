"""The attention function that a patched transformers model calls."""

import functools
from typing import Any

from torch import Tensor, nn

from layers import checks
from layers.attention.window import SlidingWindowAttention, attend_with_sinks
from layers.hf.mask import MaskPattern

# Arguments that transformers passes all the way down, and that have no bearing on attention.
_PASSED_THROUGH = frozenset({
    "position_ids", "cache_position", "use_cache", "output_hidden_states", "output_router_logits",
    "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "logits_to_keep", "token_type_ids",
})  # fmt: skip


@functools.lru_cache(maxsize=64)
def _layer(heads: int, size: int, window: int | None, **options: Any) -> SlidingWindowAttention:
    return SlidingWindowAttention(heads, size, window, **options)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskPattern,
    *,
    scaling: float | None = None,
    dropout: float | None = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The function for `AttentionInterface`: `[B, N, S, D]` in, `[B, S, N, Dv]` out. `s_aux` are sinks."""
    if not isinstance(attention_mask, MaskPattern):
        raise ValueError(
            f"a patched model takes a [B, S] attention_mask, got {checks.describe(attention_mask)}"
        )
    for name, setting in others.items():
        neutral = setting is None or setting is (name == "is_causal")
        if not neutral and name not in _PASSED_THROUGH:
            raise ValueError(f"a patched model does not implement the attention argument {name!r}")
    pattern = attention_mask
    if sliding_window is not None and sliding_window != pattern.window:
        raise ValueError(
            f"the layer's window is {sliding_window}, but its mask has the window {pattern.window}"
        )
    if pattern.keys > key.shape[2]:
        raise ValueError(f"the mask covers {pattern.keys} keys, but the cache gave {key.shape[2]}")

    batch, heads, queries, size = query.shape
    layer = _layer(
        heads,
        size,
        pattern.window,
        num_kv_heads=key.shape[1],
        scale=scaling,
        softcap=softcap,
        dropout=dropout or 0.0,
    )
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if pattern.keys < key.shape[1]:
        key, value = key[:, : pattern.keys], value[:, : pattern.keys]
    if pattern.cu_seqlens is not None:
        query, key, value = query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1)
    mask = None if pattern.key_mask is None else pattern.key_mask.to(query.device)
    output = attend_with_sinks(layer, query, key, value, s_aux, key_mask=mask, cu_seqlens=pattern.cu_seqlens)
    return output if pattern.cu_seqlens is None else output.reshape(batch, queries, heads, -1), None
