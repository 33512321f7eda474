"""This module checks `cu_seqlens`, the offsets of packed sequences, eagerly and inside a graph."""

from itertools import pairwise

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import assert_async, is_exporting


def read_lengths(cu_seqlens: Tensor, tokens: int, what: str, name: str = "cu_seqlens") -> list[int]:
    offsets = cu_seqlens.tolist() if cu_seqlens.dim() == 1 else []
    lengths = [end - begin for begin, end in pairwise(offsets)]
    if offsets[:1] != [0] or offsets[-1] != tokens or min(lengths, default=0) < 0:
        raise ValueError(f"{name} must rise from 0 to the {tokens} {what}, got {cu_seqlens}")
    return lengths


def _checked(cu_seqlens: Tensor, tokens: int, name: str, what: str) -> Tensor:
    offsets = cu_seqlens.to("cpu", torch.long, copy=True, memory_format=torch.contiguous_format)
    read_lengths(offsets, tokens, what, name)
    return offsets


_checked_op = torch.library.custom_op("ropewalk::checked_cu_seqlens", _checked, mutates_args=())


@_checked_op.register_fake
def _(cu_seqlens: Tensor, *others: object) -> Tensor:
    return cu_seqlens.new_empty(cu_seqlens.shape, dtype=torch.long, device="cpu")


def _asserted(cu_seqlens: Tensor, tokens: int, name: str, what: str) -> Tensor:
    """Check with standard operators only, so the error cannot name the values."""
    if cu_seqlens.dim() != 1:
        raise ValueError(f"{name} must have one axis, got {checks.describe(cu_seqlens)}")
    offsets = cu_seqlens.to("cpu", torch.long)
    earlier = torch.cat((offsets[:1], offsets))[:-1]
    valid = (earlier <= offsets).all() & (offsets[0] == 0) & (offsets[-1] == tokens)
    assert_async(valid, f"{name} must rise from 0 to the number of {what}")
    return offsets


def checked_cu_seqlens(
    cu_seqlens: Tensor, tokens: int, name: str = "cu_seqlens", what: str = "keys"
) -> Tensor:
    """Check `cu_seqlens` and return it as an `AttentionCall` takes it: in int64 on the host."""
    checks.integer_tensor(name, cu_seqlens)
    if is_exporting():
        return _asserted(cu_seqlens, tokens, name, what)
    return (_checked_op if torch.compiler.is_compiling() else _checked)(cu_seqlens, tokens, name, what)
