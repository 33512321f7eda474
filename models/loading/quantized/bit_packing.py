"""Unpacks unsigned integers of 1 to 8 bits, which fill int32 words from the lowest bit on, without gaps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.quantization.formats import pack, unpack
from layers.quantization.quantize import from_blocks, from_groups
from layers.quantization.tensor import QuantizedTensor
from models.loading.quantized.stored_matrix import Block, as_scales

WORDS = (torch.int32,)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def as_bytes(words: Tensor) -> Tensor:
    return words.reshape(-1).view(torch.uint8).view(len(words), -1)


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """Return the first `count` integers of each row, as uint8. Every eight of them fill `bits` bytes."""
    stream = as_bytes(words)
    stream = F.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    eight = []
    for byte, shift in (divmod(place * bits, 8) for place in range(8)):
        low = stream[..., byte] >> shift
        eight.append(low if shift + bits <= 8 else low | stream[..., byte + 1] << (8 - shift))
    return torch.stack(eight, dim=-1).bitwise_and_(2**bits - 1).flatten(1)[:, :count]


def checked_groups(name: str, groups: Tensor, size: int) -> Tensor | None:
    """Check a `g_idx`, which names each column's group. Return None if the groups lie in order."""
    groups, in_order = groups.long(), torch.arange(len(groups), device=groups.device) // size
    if torch.equal(groups, in_order):
        return None
    if not torch.equal(groups.sort().values, in_order):
        raise ValueError(
            f"{name} must put {size} columns in each of the groups 0 to {in_order[-1]}, "
            f"got {len(groups.unique())} groups from {groups.min()} to {groups.max()}, of up to "
            f"{groups.unique(return_counts=True)[1].max()} columns"
        )
    return groups


def from_words(
    words: Tensor, bits: int, scales: Tensor, zeros: Tensor, block: Block, columns: int,
    groups: Tensor | None = None,
) -> QuantizedTensor:  # fmt: skip
    """Build `(integer - zero) * scale`, with `zeros` as uint8. Rows of 4-bit words are used as they lie."""
    code = "int4" if bits <= 4 else "int8"
    packed = as_bytes(words) if bits in (4, 8) else pack(code, fields(words, bits, columns + columns % 2))
    if bits == 8:  # a `QuantizedTensor`'s codes are signed
        packed, zeros = packed ^ 128, zeros ^ 128
    signed = zeros.view(torch.int8) if code == "int4" or zeros.any() else None
    return from_packed(code, packed, as_scales(scales), signed, block, columns, groups)


def from_packed(
    code: str, packed: Tensor, scales: Tensor, zeros: Tensor | None, block: Block, columns: int,
    groups: Tensor | None,
) -> QuantizedTensor:  # fmt: skip
    """Build a `QuantizedTensor` from codes in its own packing, whose groups may be scattered."""
    if groups is None:
        return from_blocks(code, packed, scales, zeros, block, columns)
    return from_groups(code, unpack(code, packed)[:, :columns], scales, zeros, groups, block[0])
