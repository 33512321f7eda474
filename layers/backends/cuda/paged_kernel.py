"""This is the Triton source of paged attention. Importing it needs Triton."""

import triton
import triton.language as tl

from layers.backends.cuda.dot_kernel import dot


@triton.jit
def _load(
    rows: tl.tensor, present: tl.tensor, FIRST: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Load `BLOCK` channels from `FIRST` on, with zeros past `SIZE` and for rows that are not present."""
    channel = FIRST + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + channel, mask=present[:, None] & (channel < SIZE), other=0.0)


@triton.jit(do_not_specialize=["pages", "table_width", "length", "queries", "window"])
def attend(
    query: tl.tensor, output: tl.tensor, lse: tl.tensor,
    key: tl.tensor, key_page: int, key_slot: int, key_head: int,
    value: tl.tensor, value_page: int, value_slot: int, value_head: int,
    mask: tl.tensor, table: tl.tensor, rows: tl.tensor, lengths: tl.tensor,
    pages: tl.int64, table_width: tl.int32, length: tl.int64, queries: tl.int32, window: tl.int64,
    scale: tl.float32, softcap: tl.float32,
    PAGE_SIZE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, HEAD_BLOCK: tl.constexpr, TOKEN_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr, CAPPED: tl.constexpr,
) -> None:  # fmt: skip
    """One program attends a block of one token's heads, which share a KV head, to one split of its keys.

    It writes the normalized `output`, `[T, N, splits, Dv]`, and its `lse`, `[T, N, splits]`.
    Without a `table`, each row is one page of `length` keys.
    """
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    blocks = (GROUP + HEAD_BLOCK - 1) // HEAD_BLOCK
    kv_head = (tl.program_id(1) // blocks).to(tl.int64)
    member = tl.program_id(1) % blocks * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    head, is_head = token * HEADS + kv_head * GROUP + member, member < GROUP

    row = token // queries
    end = (length if table is None else tl.load(lengths + row)) - (queries - 1 - token % queries)
    if rows is not None:
        row = tl.load(rows + row)
    begin = tl.maximum(end - window, 0)
    share = tl.cdiv(tl.cdiv(end - begin, splits), TOKEN_BLOCK) * TOKEN_BLOCK
    begin += split * share
    end = tl.minimum(end, begin + share)

    # A head of 576 channels is taken as 512 and 64, since a block is a power of two.
    leading = _load(query + head * KEY_SIZE, is_head, 0, KEY_BLOCK, KEY_SIZE)
    if REST_BLOCK > 0:
        rest = _load(query + head * KEY_SIZE, is_head, KEY_BLOCK, REST_BLOCK, KEY_SIZE)
    row_max = tl.full((HEAD_BLOCK,), -3.0e38, tl.float32)
    total = tl.zeros((HEAD_BLOCK,), tl.float32)
    summed = tl.zeros((HEAD_BLOCK, VALUE_BLOCK), tl.float32)
    for step in range(tl.cdiv(end - begin, TOKEN_BLOCK).to(tl.int32)):
        position = begin + step * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)
        seen = position < end
        if table is None:
            page, slot, page_size = row + tl.zeros_like(position), position, length
        else:
            column = (position // PAGE_SIZE).to(tl.int32) % table_width
            page = tl.load(table + row * table_width + column, mask=seen, other=0).to(tl.int64)
            slot, page_size = position % PAGE_SIZE, PAGE_SIZE
        # The host cannot check a table on the device. A page that is not there is not read, and gives NaN.
        exists = (page >= 0) & (page < pages)
        seen = seen & exists
        if mask is not None:
            seen = seen & (tl.load(mask + page * page_size + slot, mask=seen, other=0) != 0)

        keys = key + page * key_page + slot * key_slot + kv_head * key_head
        scores = dot(leading, tl.trans(_load(keys, seen, 0, KEY_BLOCK, KEY_SIZE)))
        if REST_BLOCK > 0:
            scores += dot(rest, tl.trans(_load(keys, seen, KEY_BLOCK, REST_BLOCK, KEY_SIZE)))
        scores *= scale
        if CAPPED:
            scores = softcap * _tanh(scores / softcap)
        scores = tl.where(seen[None, :], scores, tl.where(exists, -float("inf"), float("nan"))[None, :])

        new_max = tl.maximum(row_max, tl.max(scores, axis=1))
        rescale, weights = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
        values = value + page * value_page + slot * value_slot + kv_head * value_head
        weighted = dot(weights.to(leading.dtype), _load(values, seen, 0, VALUE_BLOCK, VALUE_SIZE))
        row_max, total, summed = (
            new_max,
            total * rescale + tl.sum(weights, axis=1),
            summed * rescale[:, None] + weighted,
        )

    place, channel = head * splits + split, tl.arange(0, VALUE_BLOCK)[None, :]
    divisor = tl.where(total == 0, 1.0, total)
    tl.store(lse + place, tl.where(total == 0, -float("inf"), row_max + tl.log(divisor)), mask=is_head)
    target, present = (
        output + place[:, None] * VALUE_SIZE + channel,
        is_head[:, None] & (channel < VALUE_SIZE),
    )
    tl.store(target, summed / divisor[:, None], mask=present)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Compute tanh, by its series near zero, where the difference of exponentials would lose digits."""
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    far = (1 - decay) / (1 + decay)
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def join(
    parts: tl.tensor, part_lse: tl.tensor, output: tl.tensor, lse: tl.tensor,
    SPLITS: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program joins one block of channels over the splits that `attend` wrote for one head."""
    head = tl.program_id(0).to(tl.int64)
    place = head * SPLITS + tl.arange(0, SPLITS)
    channel = tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    own = tl.load(part_lse + place)
    row_max = tl.maximum(tl.max(own, axis=0), -3.0e38)
    weights = tl.exp(own - row_max)
    total = tl.sum(weights, axis=0)
    divisor = tl.where(total == 0, 1.0, total)
    values = tl.load(
        parts + place[:, None] * VALUE_SIZE + channel[None, :], mask=channel[None, :] < VALUE_SIZE
    )
    joined = tl.sum(values * weights[:, None], axis=0) / divisor
    tl.store(output + head * VALUE_SIZE + channel, joined, mask=channel < VALUE_SIZE)
    tl.store(lse + head, tl.where(total == 0, -float("inf"), row_max + tl.log(divisor)))
