"""Checks `cu_seqlens`, the running totals of packed sequences, also from inside a graph."""

from itertools import pairwise

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import is_exporting


def read_lengths(cu_seqlens: Tensor, tokens: int, what: str) -> list[int]:
    """The length of each sequence."""
    edges = cu_seqlens.tolist() if cu_seqlens.dim() == 1 else []
    counts = [end - begin for begin, end in pairwise(edges)]
    if edges[:1] != [0] or edges[-1] != tokens or min(counts, default=0) < 0:
        raise ValueError(f"cu_seqlens must rise from 0 to the {tokens} {what}, got {cu_seqlens}")
    return counts


def _checked_bounds(cu_seqlens: Tensor, tokens: int) -> Tensor:
    cu_seqlens_k = cu_seqlens.to("cpu", torch.long, copy=True, memory_format=torch.contiguous_format)
    read_lengths(cu_seqlens_k, tokens, "keys")
    return cu_seqlens_k


_checked_bounds_op = torch.library.custom_op("ropewalk::checked_bounds", _checked_bounds, mutates_args=())


@_checked_bounds_op.register_fake
def _(cu_seqlens: Tensor, tokens: int) -> Tensor:
    return cu_seqlens.new_empty(cu_seqlens.shape, dtype=torch.long, device="cpu")


def _asserted_bounds(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The same check in standard operators, which cannot name the values."""
    if cu_seqlens.dim() != 1:
        raise ValueError(f"cu_seqlens must have one axis, got {checks.describe(cu_seqlens)}")
    cu_seqlens_k = cu_seqlens.to("cpu", torch.long)
    earlier = torch.cat((cu_seqlens_k[:1], cu_seqlens_k))[:-1]
    sound = (earlier <= cu_seqlens_k).all() & (cu_seqlens_k[0] == 0) & (cu_seqlens_k[-1] == tokens)
    torch._assert_async(sound, "cu_seqlens must rise from 0 to the number of keys")
    return cu_seqlens_k


def checked_cu_seqlens(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """As an `AttentionCall` takes them: in int64 on the host."""
    checks.integer_tensor("cu_seqlens", cu_seqlens)
    if is_exporting():
        return _asserted_bounds(cu_seqlens, tokens)
    return (_checked_bounds_op if torch.compiler.is_compiling() else _checked_bounds)(cu_seqlens, tokens)
