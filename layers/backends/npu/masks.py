"""These are the masks of Ascend's attention operators, which are true for a hidden key."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support.torch_state import outside_inference_mode
from layers.backends.ops import AttentionCall, Keys

_NO_LIMIT = 2**31 - 1
_FULL, _CAUSAL, _BAND = 0, 3, 4  # sparse_mode; the last two align the queries with the last keys
_MOST_QUERIES = 1024  # under one dense mask


class Attended(NamedTuple):
    output: Tensor  # [B, Sq, N, Dv]
    lse: Tensor | None  # [B, Sq, N]


def _new_triangle(device: torch.device) -> Tensor:
    """Build the one mask that the banded modes take at any length. Without it they see everything."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


@functools.cache
def _stored_triangle(device: torch.device) -> Tensor:
    with outside_inference_mode():  # a backward pass may have to save it
        return _new_triangle(device)


def band(call: AttentionCall, spelling: str = "tokens") -> dict[str, Any]:
    if call.window is None and not call.causal:
        return {"sparse_mode": _FULL}
    triangle = (_new_triangle if torch.compiler.is_compiling() else _stored_triangle)(call.query.device)
    if call.window is None:
        return {"sparse_mode": _CAUSAL, "atten_mask": triangle}
    # Both ends of the band are included, so a window of W keys reaches W - 1 back.
    behind, ahead = (min(reach, _NO_LIMIT) for reach in call.reach())
    return {
        "sparse_mode": _BAND,
        "atten_mask": triangle,
        f"pre_{spelling}": behind,
        f"next_{spelling}": ahead,
    }


class Dense(NamedTuple):
    """This mask hides no whole row, which the operators would get wrong. `finish` blanks such queries."""

    hidden: Tensor  # [B, 1, Sq, Skv]
    sees_any: Tensor  # [B, Sq, 1]

    @staticmethod
    def of(visible: Tensor) -> "Dense":
        sees_any = visible.any(dim=-1, keepdim=True)
        return Dense((~visible & sees_any)[:, None].contiguous(), sees_any)

    def finish(self, found: Attended) -> Attended:
        lse = None if found.lse is None else found.lse.where(self.sees_any, -torch.inf)
        return Attended(found.output.where(self.sees_any[..., None], 0), lse)


Kernel = Callable[[Tensor, Tensor, Tensor, dict[str, Any]], Attended]


def attend_in_reach(call: AttentionCall, keys: Keys, kernel: Kernel, spelling: str = "tokens") -> Attended:
    """Call `kernel(query, key, value, mask arguments)`, for a block of queries at a time if padded."""
    queries, count = call.query.shape[1], keys.key.shape[1]
    if keys.mask is None:  # for one query the band is ignored, and all of these keys are in it
        return kernel(call.query, keys.key, keys.value, band(call, spelling) if queries > 1 else {})
    behind, ahead = (min(reach, count) for reach in call.reach())
    parts = []
    for index, query in enumerate(call.query.split(_MOST_QUERIES, dim=1)):
        begin = count - queries + index * _MOST_QUERIES
        first, end = max(0, begin - behind), min(count, begin + query.shape[1] + ahead)
        own = torch.arange(begin, begin + query.shape[1], device=query.device)[:, None]
        others = torch.arange(first, end, device=query.device)
        dense = Dense.of(keys.mask[:, None, first:end] & (others >= own - behind) & (others <= own + ahead))
        found = kernel(query, keys.key[:, first:end], keys.value[:, first:end], {"atten_mask": dense.hidden})
        parts.append(dense.finish(found))
    if len(parts) == 1:
        return parts[0]
    lses = [part.lse for part in parts if part.lse is not None]
    return Attended(torch.cat([part.output for part in parts], 1), torch.cat(lses, 1) if lses else None)
