"""Reads "fp8": E4M3 matrices with a scale for each block or for all, and DeepSeek-V4's FP4 experts."""

from collections.abc import Mapping
from typing import Any

import torch

from layers.quantization.quantize import from_blocks
from models.loading.quantized.stored_matrix import (
    ALL,
    EXPONENT_DTYPES,
    FP8,
    SCALE_DTYPES,
    Parts,
    Unpack,
    as_scales,
    block_of,
    refuse_any,
)

# Two E2M1 values a byte, the first in its low half, and a scale for every 32 of a row.
_FP4_DTYPES, _FP4_BLOCK = (torch.int8, torch.float4_e2m1fn_x2), (1, 32)


class FP8Reader:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        block = settings.get("weight_block_size")
        self._block = (ALL, ALL) if block is None else block_of("weight_block_size", block)
        # GPTQModel writes this key, and divides by the scales that all others multiply by.
        refuse_any(settings, "weight_scale_semantics")

    def take(self, parts: Parts) -> Unpack | None:
        scale = "weight_scale" if parts.dtype("weight_scale") else "weight_scale_inv"  # the same factor
        parts.check_unscaled(scale)
        if parts.dtype("weight") not in (FP8, *_FP4_DTYPES) and not parts.dtype(scale):
            return None
        if parts.dtype("weight") in _FP4_DTYPES:
            code, blocks = "fp4", [_FP4_BLOCK]
            weight = parts.take("weight", _FP4_DTYPES, (parts.rows, -(-parts.columns // 2)))
        else:
            code, blocks = "fp8", [self._block]
            weight = parts.take("weight", [FP8], (parts.rows, parts.columns))
        scales, block = parts.choose(scale, SCALE_DTYPES + EXPONENT_DTYPES, parts.grids(blocks))
        return lambda: from_blocks(
            code, weight.view(torch.uint8), as_scales(scales), None, block, parts.columns
        )
