"""Reads the mask that transformers asks for into a few integers, or refuses it. None is ever built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


@dataclass
class MaskPattern:
    """A causal mask over the first `keys` keys, the last of which belong to the queries."""

    keys: int
    window: int | None = None
    key_mask: Tensor | None = None  # [B, keys]
    cu_seqlens: Tensor | None = None  # over the flattened batch
    causal: bool = False

    ndim = 4  # `generate` with a static cache takes this to mean that the mask is ready


def describe_mask(
    *,
    q_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | MaskPattern | None,
    **sizes: Any,
) -> MaskPattern:
    """The function for `AttentionMaskInterface`."""
    if isinstance(attention_mask, MaskPattern):
        return attention_mask
    end = int(q_offset) + q_length
    pattern = MaskPattern(keys=end - kv_offset)  # a static cache has unused slots after these
    _read(mask_function, pattern)
    if not pattern.causal:
        raise ValueError("a patched model implements causal attention only, got a mask that is not causal")
    if attention_mask is not None:
        if attention_mask.dim() != 2 or attention_mask.shape[1] < end:
            raise ValueError(
                f"attention_mask must be [B, {end}], cached tokens included, got {list(attention_mask.shape)}"
            )
        real = attention_mask[:, kv_offset:end]
        pattern.key_mask = None if real.all() else real
    return pattern


def _captured(function: Any) -> dict[str, Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _read(function: Callable[..., Any], pattern: MaskPattern) -> None:
    """transformers composes a mask from closures, so each is known by the function that made it."""
    if function is masking_utils.causal_mask_function:
        pattern.causal = True
        return
    known = getattr(function, "__module__", None) == masking_utils.__name__
    maker = function.__qualname__.partition(".")[0] if known else None
    captured = _captured(function) if known else {}
    if maker == "and_masks":
        for part in captured["mask_functions"]:
            _read(part, pattern)
    elif maker == "sliding_window_overlay":
        pattern.window = min(captured["sliding_window"], pattern.window or captured["sliding_window"])
    elif maker == "remap_positions_for_packed_sequence":
        _read(captured["mask_function"], pattern)  # within a sequence, distances stay the same
    elif maker == "packed_sequence_mask_function":
        numbers = captured["packed_sequence_mask"]
        starts = numbers.diff(dim=1, prepend=numbers[:, :1] - 1).flatten().nonzero()[:, 0]
        pattern.cu_seqlens = torch.cat((starts, starts.new_tensor([numbers.numel()]))).cpu()
    else:
        raise ValueError(f"a patched model does not implement the mask pattern {maker or function!r}")
