"""This module packs and decodes the number formats of quantized weights."""

import torch
from torch import Tensor

# The native kernels know these by name. int4 counts from 0 to 15 and int8 is signed; fp4 is E2M1, and
# fp8 is E4M3.
BITS = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
RUN = 32  # a run is the codes that a kernel takes at a time; rows and groups hold whole runs


def pack(code: str, codes: Tensor) -> Tensor:
    """Pack one byte per code into uint8 `[rows, bytes]`. The first of two 4-bit codes is the low half."""
    codes = codes.view(torch.uint8)
    return codes.contiguous() if BITS[code] == 8 else codes[:, 0::2] | codes[:, 1::2] << 4


def unpack(code: str, packed: Tensor) -> Tensor:
    return packed if BITS[code] == 8 else torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1)


def decode(code: str, packed: Tensor) -> Tensor:
    """Return each code's value in float32, before its zero point and scale."""
    codes = unpack(code, packed)
    if code == "int4":
        return codes.float()
    if code == "int8":
        return codes.view(torch.int8).float()
    # By arithmetic, since few devices have these dtypes.
    mantissa, bias = (1, 1) if code == "fp4" else (3, 7)
    sign = 1 << (BITS[code] - 1)
    magnitude = (codes & (sign - 1)).int()
    normal = ((magnitude << (23 - mantissa)) + ((127 - bias) << 23)).view(torch.float32)
    # A subnormal lacks the leading 1 that `normal` gave it.
    values = normal.minimum(2 * normal - 2.0 ** (1 - bias))
    values = values.masked_fill(magnitude == 127, torch.nan) if code == "fp8" else values
    return values.where(codes < sign, -values)


def decode_scales(scales: Tensor) -> Tensor:
    """Return the scales in float32. Bytes are E8M0: powers of two, from 2^-127."""
    if scales.dtype != torch.uint8:
        return scales.float()
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
