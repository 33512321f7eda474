"""Reads compressed-tensors, as LLM Compressor saves it.

A matrix is `weight` in int8 or FP8, or `weight_packed`: words of integers, or bytes of two FP4 values.
Its `weight_scale` and `weight_zero_point` are `[blocks of rows, blocks of columns]`. The config may declare
several schemes, and the dtypes and shapes of a matrix's parts tell which is its own.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers.quantization.tensor import QuantizedTensor
from models.loading.quantized.bit_packing import (
    WORDS,
    checked_groups,
    fields,
    from_packed,
    from_words,
    words_for,
)
from models.loading.quantized.stored_matrix import (
    ALL,
    EXPONENT_DTYPES,
    FP8,
    SCALE_DTYPES,
    Block,
    Parts,
    Unpack,
    as_scales,
    block_of,
    group_of,
    refuse_any,
)

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision",
    "mxfp8-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized",
)  # fmt: skip
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")
_BITS = {"int": range(1, 9), "float": (4, 8)}
_ZEROS = "weight_zero_point"


class _Scheme(NamedTuple):
    number_type: str
    bits: int
    block: Block
    needs: frozenset[str]  # the parts that not every scheme has

    def widths(self, columns: int) -> dict[tuple[str, torch.dtype | None], int]:
        """Give the length of a row of codes, for each name and dtype that they may be stored under."""
        if self.number_type == "int":
            return {
                ("weight", torch.int8): columns,
                ("weight_packed", torch.int32): words_for(columns, self.bits),
            }
        if self.bits == 8:
            return {("weight", FP8): columns}
        return {("weight_packed", torch.uint8): -(-columns // 2)}


class CompressedReader:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        refuse_any(settings, "transform_config", "moe_sparsity_config")
        sparsity = _object("sparsity_config", settings.get("sparsity_config"))
        checks.one_of("the format of sparsity_config", sparsity.get("format", "dense"), ("dense",))
        self._schemes = []
        for name, stored in _object("config_groups", settings.get("config_groups")).items():
            if weights := _object(f"the weights of {name}", _object(name, stored).get("weights")):
                layout = stored.get("format") or settings.get("format")
                checks.one_of("the format of compressed-tensors", layout, _FORMATS)
                self._schemes.append(_scheme(weights))

    def take(self, parts: Parts) -> Unpack | None:
        parts.check_unscaled("weight_scale")
        has_codes = parts.dtype("weight_packed") or parts.dtype("weight") in (torch.int8, FP8)
        if not has_codes and not (parts.dtype("weight") and parts.dtype("weight_scale")):
            return None
        stored, schemes = self._take_codes(parts)
        number_type, bits = schemes[0].number_type, schemes[0].bits
        dtypes = SCALE_DTYPES + EXPONENT_DTYPES if number_type == "float" else checks.FLOAT_DTYPES
        scales, block = parts.choose("weight_scale", dtypes, parts.grids(x.block for x in schemes))
        needs = frozenset.intersection(*(x.needs for x in schemes if parts.clipped(x.block) == block))
        divisor = zeros = groups = None
        if "weight_global_scale" in needs and scales.dtype not in EXPONENT_DTYPES:
            divisor = parts.take("weight_global_scale", checks.FLOAT_DTYPES, (1, 1))
        if _ZEROS in needs or parts.dtype(_ZEROS):
            zeros = _take_zeros(parts, number_type, bits if stored.dtype in WORDS else 8, scales.shape)
        if "weight_g_idx" in needs or parts.dtype("weight_g_idx"):
            groups = _take_groups(parts, block)

        def unpack() -> QuantizedTensor:
            factors = as_scales(scales) if divisor is None else scales.float() / divisor.float()
            if stored.dtype not in WORDS:
                code = "int8" if number_type == "int" else f"fp{bits}"
                return from_packed(
                    code, stored.view(torch.uint8), factors, zeros, block, parts.columns, groups
                )
            offsets = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)  # which made them unsigned
            offsets += 0 if zeros is None else zeros.view(torch.uint8)
            return from_words(stored, bits, factors, offsets, block, parts.columns, groups)

        return unpack

    def _take_codes(self, parts: Parts) -> tuple[Tensor, list[_Scheme]]:
        """Take the codes, with the schemes that would store them so."""
        part = "weight_packed" if parts.dtype("weight_packed") else "weight"
        dtype, rows, columns = parts.dtype(part), parts.rows, parts.columns
        widths = {x: width for x in self._schemes if (width := x.widths(columns).get((part, dtype)))}
        if dtype is None or not widths:
            raise ValueError(f"{parts.name(part)} is stored as {dtype}, which fits none of the config_groups")
        stored, width = parts.choose(part, [dtype], {width: (rows, width) for width in widths.values()})
        if parts.dtype("weight_shape"):
            shape = parts.take("weight_shape", checks.INTEGER_DTYPES, (2,)).tolist()
            if shape != [rows, columns]:
                raise ValueError(
                    f"{parts.name('weight_shape')} is {shape}, but the config needs {[rows, columns]}"
                )
        return stored, [scheme for scheme in widths if widths[scheme] == width]


def _object(name: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} in quantization_config must be a JSON object, got {value!r}")
    return value or {}


def _scheme(weights: Mapping[str, Any]) -> _Scheme:
    """Parse a scheme, with the defaults of compressed-tensors."""
    number_type, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    size = weights.get("group_size")
    checks.one_of("the type of quantized weights", number_type, _BITS)
    checks.one_of(f"num_bits of {number_type} weights", bits, _BITS[number_type])
    strategy = weights.get("strategy") or ("tensor" if size is None else "group")
    checks.one_of("the strategy of weights", strategy, _STRATEGIES)
    if strategy == "block":
        block = block_of("block_structure", weights.get("block_structure"))
    else:
        block = (ALL, ALL) if strategy == "tensor" else group_of(-1 if strategy == "channel" else size)
    needs = {
        _ZEROS: not weights.get("symmetric", True),
        "weight_g_idx": strategy == "group" and weights.get("actorder") in (True, "group", "dynamic"),
        "weight_global_scale": strategy == "tensor_group",
    }
    return _Scheme(number_type, int(bits), block, frozenset(part for part in needs if needs[part]))


def _take_zeros(parts: Parts, number_type: str, bits: int, grid: torch.Size) -> Tensor | None:
    """Take the zero points as int8. Early releases store them unpacked, also where all are 0."""
    if number_type == "int" and parts.dtype(_ZEROS) in WORDS:
        words = parts.take(_ZEROS, WORDS, (words_for(grid[0], bits), grid[1]))
        return (fields(words.t(), bits, grid[0]).t() - 2 ** (bits - 1)).view(torch.int8)
    zeros = parts.take(_ZEROS, [torch.int8] if number_type == "int" else [*SCALE_DTYPES, torch.uint8], grid)
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if number_type == "int" else (0, 0)
    least, most = zeros.float().aminmax()
    if not low <= least <= most <= high:
        raise ValueError(f"{parts.name(_ZEROS)} must lie in {low} to {high}, got {least:g} to {most:g}")
    return zeros if least or most else None


def _take_groups(parts: Parts, block: Block) -> Tensor | None:
    stored = parts.take("weight_g_idx", checks.INTEGER_DTYPES, (parts.columns,))
    unset = (stored == -1).all()  # as the library makes it, until an ordering is found
    return None if unset else checked_groups(parts.name("weight_g_idx"), stored, block[1])
