"""This is the Triton source of products with weights as they are stored. Importing it needs Triton.

A weight is `codes`, `scales`, `zeros` and `order`, as `QuantizedTensor` has them, or for the CODE "float"
just its values. It has WIDTH rows of COUNT codes, which stand for DEPTH columns.
"""

import triton
import triton.language as tl

from layers.backends.cuda.dot_kernel import dot
from layers.quantization.formats import RUN

_RUN = tl.constexpr(RUN)
_NO_EXPERT = tl.constexpr(2**31 - 1)


@triton.jit
def _decode(code: tl.tensor, zero: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Turn int32 codes into float32, less their zero points, by bit operations that any GPU does fast."""
    if CODE == "fp4":  # its sign, exponent and mantissa go where float32 has them, subnormals too
        value = ((code << 28) >> 6 & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126 - zero
    elif CODE == "fp8":
        value = ((code << 24) >> 4 & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120 - zero
        value = tl.where((code & 127) == 127, float("nan"), value)
    else:  # the low bits of 2^23 count in ones
        offset: tl.constexpr = 128 if CODE == "int8" else 0
        value = (code ^ (0x4B000000 + offset)).to(tl.float32, bitcast=True) - (zero + (2.0**23 + offset))
    return value


@triton.jit
def _tile(
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, row: tl.tensor, first: tl.tensor,
    CODE: tl.constexpr, COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the values of TILE_DEPTH codes from `first` on, for each `row`. Past a row's end they are 0."""
    if CODE == "float":
        column = first + tl.arange(0, TILE_DEPTH)[None, :]
        values = tl.load(codes + row[:, None] * COUNT + column, mask=column < COUNT, other=0.0)
    else:
        RUNS: tl.constexpr = (COUNT + _RUN - 1) // _RUN
        BYTES: tl.constexpr = _RUN // 2 if CODE == "int4" or CODE == "fp4" else _RUN
        run = first // _RUN + tl.arange(0, TILE_DEPTH // _RUN)[None, :, None]
        row, present = row[:, None, None], run < RUNS
        byte = (row * RUNS + run) * BYTES + tl.arange(0, BYTES)[None, None, :]
        code = tl.load(codes + byte, mask=present, other=0).to(tl.int32)
        if BYTES < _RUN:
            code = tl.interleave(code & 15, code >> 4)
        block = row // BLOCK_ROWS * ((RUNS * _RUN + GROUP - 1) // GROUP) + run // (GROUP // _RUN)
        scale = tl.load(scales + block, mask=present, other=0.0)
        if scale.dtype == tl.uint8:
            scale = tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        zero = 0.0 if zeros is None else tl.load(zeros + block, mask=present, other=0).to(tl.float32)
        values = tl.reshape(_decode(code, zero, CODE) * scale.to(tl.float32), (row.shape[0], TILE_DEPTH))
    return values


@triton.jit
def _columns(
    order: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr, COUNT: tl.constexpr, TILE_DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the column that each code from `first` on stands for, and whether it has one."""
    column = first + tl.arange(0, TILE_DEPTH)[None, :]
    present = column < COUNT
    if order is not None:
        column = tl.load(order + column, mask=present, other=-1)
        present = (column >= 0) & (column < DEPTH)
    return column, present


@triton.jit
def _times(
    x: tl.tensor, token: tl.tensor, is_token: tl.tensor, row: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    CODE: tl.constexpr, DEPTH: tl.constexpr, COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply each `row` of the weight by each `token` of `x`, and return float32 `[rows, tokens]`."""
    # The matrix units take 16 tokens or more, so a lone token is multiplied element by element.
    ALONE: tl.constexpr = token.shape[0] == 1
    total = tl.zeros((row.shape[0], TILE_DEPTH if ALONE else token.shape[0]), tl.float32)
    for first in range(0, COUNT, TILE_DEPTH):
        column, is_column = _columns(order, first, DEPTH, COUNT, TILE_DEPTH)
        inputs = tl.load(x + token[:, None] * DEPTH + column, mask=is_token[:, None] & is_column, other=0.0)
        values = _tile(codes, scales, zeros, row, first, CODE, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH)
        if ALONE:
            total += values.to(tl.float32) * inputs.to(tl.float32)
        else:
            total += dot(values.to(inputs.dtype), tl.trans(inputs))
    if ALONE:
        total = tl.sum(total, axis=1)[:, None]
    return total


@triton.jit
def _own_tile(
    WIDTH: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's tokens, and its rows of the weight. Both may reach past the end."""
    tiles, program = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH, tl.program_id(0).to(tl.int64)
    token = program // tiles * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    return token, program % tiles * TILE_WIDTH + tl.arange(0, TILE_WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def project(
    x: tl.tensor, output: tl.tensor, bias: tl.tensor, tokens: tl.int32,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    CODE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Apply a linear layer to `x`, `[tokens, DEPTH]`, and write `output`, `[tokens, WIDTH]`."""
    token, row = _own_tile(WIDTH, TILE_TOKENS, TILE_WIDTH)
    total = _times(
        x, token, token < tokens, tl.minimum(row, WIDTH - 1), codes, scales, zeros, order,
        CODE, DEPTH, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH,
    )  # fmt: skip
    token, row = token[None, :], row[:, None]
    if bias is not None:
        total += tl.load(bias + row, mask=row < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + token * WIDTH + row, total, mask=(token < tokens) & (row < WIDTH))


@triton.jit
def _at(address: tl.tensor, like: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(like.dtype), ALIGNMENT)


@triton.jit
def _expert_times(
    x: tl.tensor, token: tl.tensor, is_token: tl.tensor, row: tl.tensor, addresses: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    CODE: tl.constexpr, DEPTH: tl.constexpr, COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GROUP: tl.constexpr, TILE_DEPTH: tl.constexpr, ALIGNMENT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Do as `_times` does, with the weight whose four parts lie at `addresses` and are like those given."""
    return _times(
        x, token, is_token, row, _at(addresses, codes, ALIGNMENT),
        None if scales is None else _at(addresses + 1, scales, 1),
        None if zeros is None else _at(addresses + 2, zeros, 1),
        None if order is None else _at(addresses + 3, order, 1),
        CODE, DEPTH, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count", "experts"])
def project_experts(
    x: tl.tensor, output: tl.tensor, chosen: tl.tensor, choices: tl.tensor, shares: tl.tensor,
    table: tl.tensor, count: tl.int32, experts: tl.int32, limit: tl.float32,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    CODE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE_DEPTH: tl.constexpr,
    TOP_K: tl.constexpr, ALIGNMENT: tl.constexpr,
) -> None:  # fmt: skip
    """Run half of the `chosen` expert for each of `count` choices, and write `output`, `[count, WIDTH]`.

    Without `shares` that half is the gate and the up weight, and `x` has a row for each token. With them it
    is the down weight, and `x` has a row for each choice. `choices` lists the choices by expert, if they are
    sorted. `table`, `[experts, 3, 4]`, has the address of each weight's parts, and zeros for absent experts.
    """
    choice, row = _own_tile(WIDTH, TILE_TOKENS, TILE_WIDTH)
    is_choice, in_weight = choice < count, tl.minimum(row, WIDTH - 1)
    if choices is not None:
        choice = tl.load(choices + choice, mask=is_choice, other=0)
    number = tl.load(chosen + choice, mask=is_choice, other=-1).to(tl.int64)
    held = tl.load(table + number * 12, mask=(number >= 0) & (number < experts), other=0) != 0
    target, is_row = output + choice[None, :] * WIDTH + row[:, None], row[:, None] < WIDTH
    if shares is not None:
        tl.store(target, 0.0, mask=is_row & (is_choice & ~held)[None, :])

    # Sorted choices leave few experts in one tile, and it takes those in turn.
    waiting = tl.where(held, number, _NO_EXPERT)
    expert = tl.min(waiting, axis=0)
    while expert != _NO_EXPERT:
        own, addresses = waiting == expert, table + expert * 12
        if shares is None:
            gate = _expert_times(
                x, choice // TOP_K, own, in_weight, addresses, codes, scales, zeros, order,
                CODE, DEPTH, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH, ALIGNMENT,
            )  # fmt: skip
            up = _expert_times(
                x, choice // TOP_K, own, in_weight, addresses + 4, codes, scales, zeros, order,
                CODE, DEPTH, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH, ALIGNMENT,
            )  # fmt: skip
            gate = tl.where(gate > limit, limit, gate)  # which keeps a NaN
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            result = gate * tl.sigmoid(gate) * up
        else:
            result = tl.load(shares + choice, mask=own, other=0.0)[None, :] * _expert_times(
                x, choice, own, in_weight, addresses + 8, codes, scales, zeros, order,
                CODE, DEPTH, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH, ALIGNMENT,
            )  # fmt: skip
        tl.store(target, result, mask=is_row & own[None, :])
        waiting = tl.where(own, _NO_EXPERT, waiting)
        expert = tl.min(waiting, axis=0)


@triton.jit(do_not_specialize=["start", "stop"])
def expand(
    output: tl.tensor, start: tl.int32, stop: tl.int32,
    codes: tl.tensor, scales: tl.tensor, zeros: tl.tensor, order: tl.tensor,
    CODE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, COUNT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, GROUP: tl.constexpr, TILE_WIDTH: tl.constexpr, TILE_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write the values of the weight's rows from `start` to `stop` to `output`, `[stop - start, DEPTH]`."""
    row = start + tl.program_id(0).to(tl.int64) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    first = tl.program_id(1) * TILE_DEPTH
    column, is_column = _columns(order, first, DEPTH, COUNT, TILE_DEPTH)
    in_weight = tl.minimum(row, WIDTH - 1)
    values = _tile(codes, scales, zeros, in_weight, first, CODE, COUNT, BLOCK_ROWS, GROUP, TILE_DEPTH)
    tl.store(output + (row[:, None] - start) * DEPTH + column, values, mask=(row[:, None] < stop) & is_column)
