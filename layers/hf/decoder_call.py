"""These functions read from the arguments of a transformers decoder where its packed documents begin."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.hf.packed_documents import given_lengths, given_starts, offsets_in_documents


def document_starts(arguments: dict[str, Any]) -> Tensor | None:
    """Mark in `[B, S]` each token that begins a document after its row's first, if the call may have any."""
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return None
    (batch, count), cache = tokens.shape[:2], arguments.get("cache")
    if (lengths := given_lengths(arguments)) is not None:
        keys = count if cache is None else count + int(cache.get_seq_length())
        return F.pad(given_starts(lengths, tokens.new_empty(batch, 0, count, 0), keys)[:, 1:], (1, 0))

    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if positions is None or count < 2:
        return None
    if positions.dim() == 3:
        if len(positions) == 3:  # there is no row for the text, and an image's positions fall back
            return None
        positions = positions[0]
    positions = positions.to(tokens.device).expand(batch, count)
    if (real := _real_tokens(mask)) is not None:
        # Padding may have any position, so each real token is compared with the last real one before it.
        real = real[:, -count:].to(tokens.device).expand(batch, count)
        last = (torch.arange(count, device=real.device) - offsets_in_documents(real))[:, :-1]
        starts = real[:, 1:] & real.gather(1, last) & (positions[:, 1:] <= positions.gather(1, last))
    elif mask is not None and cache is not None:  # a ready mask of `generate`, whose padding is not known
        return None
    else:
        starts = positions.diff(dim=1) <= 0
    return F.pad(starts if cache is None else starts & (cache.get_seq_length() == 0), (1, 0))


def _real_tokens(mask: Any) -> Tensor | None:
    if isinstance(mask, dict):  # as `generate` prepares it for a static cache
        counted = mask.get("compression", mask.get("indexed_attention"))
        return None if counted is None else torch.atleast_2d(counted).diff(dim=1) == 1
    return mask != 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None
