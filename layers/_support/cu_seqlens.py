"""Checks `cu_seqlens`, the running totals of packed sequences, also from inside a graph."""

from itertools import pairwise

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import is_exporting


def read_totals(totals: Tensor, tokens: int, what: str) -> list[int]:
    """The length of each sequence."""
    edges = totals.tolist() if totals.dim() == 1 else []
    counts = [end - begin for begin, end in pairwise(edges)]
    if edges[:1] != [0] or edges[-1] != tokens or min(counts, default=0) < 0:
        raise ValueError(f"cu_seqlens must rise from 0 to the {tokens} {what}, got {totals}")
    return counts


def _checked_bounds(totals: Tensor, tokens: int) -> Tensor:
    bounds = totals.to("cpu", torch.long, copy=True, memory_format=torch.contiguous_format)
    read_totals(bounds, tokens, "keys")
    return bounds


_checked_bounds_op = torch.library.custom_op("ropewalk::checked_bounds", _checked_bounds, mutates_args=())


@_checked_bounds_op.register_fake
def _(totals: Tensor, tokens: int) -> Tensor:
    return totals.new_empty(totals.shape, dtype=torch.long, device="cpu")


def _asserted_bounds(totals: Tensor, tokens: int) -> Tensor:
    """The same check in standard operators, which cannot name the values."""
    if totals.dim() != 1:
        raise ValueError(f"cu_seqlens must have one axis, got {checks.describe(totals)}")
    bounds = totals.to("cpu", torch.long)
    earlier = torch.cat((bounds[:1], bounds))[:-1]
    sound = (earlier <= bounds).all() & (bounds[0] == 0) & (bounds[-1] == tokens)
    torch._assert_async(sound, "cu_seqlens must rise from 0 to the number of keys")
    return bounds


def checked_bounds(totals: Tensor, tokens: int) -> Tensor:
    """As an `Attention` takes them: in int64 on the host."""
    checks.integer_tensor("cu_seqlens", totals)
    if is_exporting():
        return _asserted_bounds(totals, tokens)
    return (_checked_bounds_op if torch.compiler.is_compiling() else _checked_bounds)(totals, tokens)
