"""These functions check the tensors that a rotary module is called with."""

from collections.abc import Sequence

import torch
from torch import Tensor

from layers._support import checks
from layers._support.overlap import overlaps_itself
from layers._support.torch_state import readable

NOT_FOR_TRANSFORMERS = (
    "this module takes (positions, query, key), but was called as transformers calls its rotary_emb; "
    "for that, use layers.hf.RotaryEmbedding(config)"
)


def shifted_positions(positions: Tensor, offsets: Tensor | None, axes: int) -> Tensor:
    """Return `positions + offsets` in int64, as `[T]`, `[B, S]` or `[axes, B, S]`."""
    if isinstance(positions, Tensor) and positions.is_floating_point() and positions.dim() == 3:
        raise ValueError(
            f"positions must be integers, got {checks.describe(positions)}: {NOT_FOR_TRANSFORMERS}"
        )
    checks.integer_tensor("positions", positions)
    if positions.dim() not in (1, 2) and not has_axes(positions, axes):
        shapes = f"[T], [B, S], [{axes}, T] or [{axes}, B, S]" if axes else "[T] or [B, S]"
        raise ValueError(f"positions must have shape {shapes}, got {list(positions.shape)}")
    if offsets is None:
        return positions if positions.dtype is torch.int64 else positions.long()
    checks.integer_tensor("offsets", offsets)
    sizes = zip(offsets.shape[::-1], positions.shape[::-1], strict=False)
    if offsets.dim() > positions.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"offsets must broadcast to {list(positions.shape)}, got {list(offsets.shape)}")
    return positions.long() + offsets.to(positions.device)


def has_axes(positions: Tensor, axes: int) -> bool:
    return axes > 0 and positions.dim() == 3 and positions.shape[0] == axes


def has_flat_axes(positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, axes: int) -> bool:
    """Tell whether positions are `[axes, T]` and not `[B, S]`, which wins where the operands fit both.

    Fixed sizes are looked at first, so that a graph is not tied to a token count.
    """
    if not axes or positions.dim() != 2 or not isinstance(query, Tensor):
        return False
    if query.dim() != 3:
        return query.dim() == 2 and positions.shape[0] == axes
    if query.shape[2] != head_size or positions.shape[0] != axes or query.shape[0] != positions.shape[1]:
        return False
    operands = [x for x in (query, key) if isinstance(x, Tensor)]
    return not (all(x.dim() > 2 and x.shape[1] == axes for x in operands) and query.shape[0] == axes)


def is_batch(query: Tensor, head_size: int) -> bool:
    """Tell whether `query` is `[B, S, ...]`. With one head's size last, three axes are `[T, N, D]`."""
    axes = query.dim() if isinstance(query, Tensor) else 0
    return axes == 4 or (axes == 3 and query.shape[2] != head_size)


def highest_position(positions: Tensor) -> int | None:
    """Return the highest position and refuse negative ones, or return None if reading is not free."""
    if not readable(positions):
        return None
    count = positions.numel()
    if count == 1:
        lowest = highest = int(positions.item())
    else:
        lowest, highest = map(int, positions.aminmax()) if count else (0, -1)
    if lowest < 0:
        raise ValueError(f"positions must not be negative, got {lowest}")
    return highest


def check_rows(cos: Tensor, sin: Tensor, rotary_dim: int) -> Sequence[int]:
    """Check `cos` and `sin`, and return their token shape, `[T]` or `[B, S]`."""
    checks.float_tensor("cos", cos)
    checks.float_tensor("sin", sin)
    shape = cos.shape
    if len(shape) not in (2, 3) or shape[-1] != rotary_dim or sin.shape != shape or sin.device != cos.device:
        raise ValueError(
            f"cos and sin must both be [T, {rotary_dim}] or [B, S, {rotary_dim}], "
            f"got {checks.describe(cos)} and {checks.describe(sin)}"
        )
    return shape[:-1]


def check_head_size(head_size: int, rotary_dim: int) -> None:
    if head_size < rotary_dim:
        raise ValueError(f"a head must have at least the {rotary_dim} rotary channels, got {head_size}")


def check_writable(operands: Sequence[Tensor]) -> None:
    for x in () if torch.compiler.is_compiling() else operands:
        if overlaps_itself(x):
            raise ValueError(
                f"inplace=True needs a tensor whose elements do not share memory, "
                f"got shape {list(x.shape)} with strides {list(x.stride())}"
            )


def check_max_seq_len(max_seq_len: int | Tensor, most: int) -> int:
    length = max_seq_len.tolist() if isinstance(max_seq_len, Tensor) else max_seq_len
    if isinstance(length, list) and len(length) == 1:
        length = length[0]
    return checks.integer("max_seq_len", length, 0, most)


def check_operands(
    query: Tensor, key: Tensor | None, tokens: Sequence[int], head_size: int, device: torch.device
) -> int:
    """Check `query` and `key` against the token shape, and return the size of their first axis."""
    axes, batch = len(tokens), tokens[0]
    for name, x in (("query", query),) if key is None else (("query", query), ("key", key)):
        checks.float_tensor(name, x)
        shape = x.shape
        extra = len(shape) - axes
        fits = shape[-1] == head_size if extra == 2 else extra == 1 and shape[-1] % head_size == 0
        if fits and batch == 1 and name == "query":
            batch = shape[0]  # one row of positions may serve a whole batch
        if not (fits and shape[0] == batch and shape[axes - 1] == tokens[-1]):
            lead = ", ".join(map(str, [batch, tokens[-1]][-axes:]))
            raise ValueError(
                f"{name} must have shape [{lead}, heads * {head_size}] or [{lead}, heads, {head_size}] "
                f"for positions of shape {list(tokens)}, got {list(shape)}"
            )
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, but the rotary angles are on {device}")
    return batch
