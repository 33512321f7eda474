"""This is the Triton source of the rotation. Importing it needs Triton."""

import math

import triton
import triton.language as tl

from layers.backends.ops import FAR_POSITION

_FAR = tl.constexpr(FAR_POSITION)
_TAU = tl.constexpr(math.tau)


@triton.jit
def _rope(
    source: tl.tensor, target: tl.tensor, present: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr, TAIL_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    """Rotate the heads that are `present`. `source` and `target` point to them, as `[heads, 1]`."""
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else PAIRS)
    mask = present & (pair < PAIRS)
    x = tl.load(source + first, mask=mask, other=0).to(tl.float32)
    y = tl.load(source + second, mask=mask, other=0).to(tl.float32)
    tl.store(target + first, (x * cos - y * sin).to(target.dtype.element_ty), mask=mask)
    tl.store(target + second, (y * cos + x * sin).to(target.dtype.element_ty), mask=mask)
    if TAIL_BLOCK > 0:
        tail = 2 * PAIRS + tl.arange(0, TAIL_BLOCK)[None, :]
        tail_mask = present & (tail < HEAD_SIZE)
        tl.store(target + tail, tl.load(source + tail, mask=tail_mask), mask=tail_mask)


@triton.jit
def rotate(
    query: tl.tensor, query_batch: tl.int64, query_token: tl.int64, query_head: tl.int64,
    query_out: tl.tensor, query_heads: tl.int32,
    key: tl.tensor, key_batch: tl.int64, key_token: tl.int64, key_head: tl.int64,
    key_out: tl.tensor, key_heads: tl.int32,
    cos_rows: tl.tensor, sin_rows: tl.tensor, rows: tl.int64, rows_per_batch: tl.int64, tokens: tl.int64,
    positions: tl.tensor, frequencies: tl.tensor, amplitude: tl.float32,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAIR_BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr, LOOKUP: tl.constexpr, INPLACE: tl.constexpr,
) -> None:  # fmt: skip
    """One program rotates one block of query heads, and the same block of key heads, of one token."""
    token = tl.program_id(0).to(tl.int64)
    b, t = token // tokens, token % tokens
    row = b * rows_per_batch + t
    if LOOKUP:
        row = tl.load(positions + row)
    pair = tl.arange(0, PAIR_BLOCK)[None, :]
    inside = (row >= 0) & (row < rows)
    stored = pair < tl.where(inside, PAIRS, 0)
    cos = tl.load(cos_rows + row * 2 * PAIRS + pair, mask=stored, other=0)
    sin = tl.load(sin_rows + row * 2 * PAIRS + pair, mask=stored, other=0)
    if LOOKUP:  # noqa: SIM102 - the first test is made at compile time
        if not inside:  # the host cannot check positions without waiting for the device
            frequency = tl.load(frequencies + pair, mask=pair < PAIRS, other=0)
            tau = tl.full((), _TAU, tl.float64)
            exact = row.to(tl.float64) * frequency.to(tl.float64)
            reduced = (exact - tl.floor(exact / tau) * tau).to(tl.float32)
            angle = tl.where(tl.abs(row) < _FAR, row.to(tl.float32) * frequency, reduced)
            cos, sin = tl.cos(angle) * amplitude, tl.sin(angle) * amplitude

    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]).to(tl.int64)
    source = query + b * query_batch + t * query_token + head * query_head
    target = source if INPLACE else query_out + (token * query_heads + head) * HEAD_SIZE
    _rope(source, target, head < query_heads, cos, sin, HEAD_SIZE, PAIRS, PAIR_BLOCK, TAIL_BLOCK, INTERLEAVED)
    source = key + b * key_batch + t * key_token + head * key_head
    target = source if INPLACE else key_out + (token * key_heads + head) * HEAD_SIZE
    _rope(source, target, head < key_heads, cos, sin, HEAD_SIZE, PAIRS, PAIR_BLOCK, TAIL_BLOCK, INTERLEAVED)
