"""Published quantized formats: what the config declares, and how stored values become weights."""

from typing import Any

import torch
from torch import Tensor

from layers import checks

SCALE = "_scale_inv"
# DeepSeek-V4's experts: two E2M1 values a byte, the first in its low half, and a scale for every 32 of a row.
_FP4_DTYPES, _FP4_BLOCK = (torch.int8, torch.float4_e2m1fn_x2), (1, 32)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def fp8_block_size(config: Any) -> tuple[int, int] | None:
    """The block that shares a scale, or None for a checkpoint that is not quantized."""
    quantization = getattr(config, "quantization_config", None)
    if quantization is None:
        return None
    if not isinstance(quantization, dict):
        raise ValueError(f"quantization_config must be a JSON object, got {quantization!r}")
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    if method != "fp8" or not isinstance(block, list) or len(block) != 2:
        raise ValueError(
            f"the checkpoint is quantized with {method or quantization!r}; "
            "only 'fp8' with a weight_block_size is supported"
        )
    return checks.integer("weight_block_size", block[0]), checks.integer("weight_block_size", block[1])


def take_scales(tensors: dict[str, Tensor], block: tuple[int, int] | None) -> dict[str, Tensor]:
    """Removes the scales from `tensors`, and gives them by the names of their weights."""
    names = [name for name in tensors if name + SCALE in tensors]
    for name in names:
        # Without a quantization_config, such scales are what a dequantizer left behind.
        if block is not None and tensors[name].dtype in checks.FLOAT_DTYPES:
            raise ValueError(
                f"{name} is stored as {tensors[name].dtype}, yet has the FP8 scales {name}{SCALE}; "
                "if they are applied already, remove quantization_config from config.json"
            )
    return {name: tensors.pop(name + SCALE) for name in names}


def shape_of(stored: Tensor, scaled: bool) -> torch.Size:
    """Of the weight that it stands for."""
    if scaled and stored.dtype in _FP4_DTYPES and stored.dim() == 2:
        return torch.Size((stored.shape[0], 2 * stored.shape[1]))
    return stored.shape


def _unpacked(packed: Tensor) -> Tensor:
    magnitudes, codes = torch.tensor(_FP4_MAGNITUDES, device="cpu"), packed.view(torch.uint8)
    return torch.cat((magnitudes, -magnitudes))[torch.stack((codes & 15, codes >> 4), dim=-1).int()].flatten(
        1
    )


def dequantize(name: str, weight: Tensor, scales: Tensor | None, block: tuple[int, int] | None) -> Tensor:
    """A block-scaled FP8 or FP4 matrix in float32."""
    if weight.dtype in _FP4_DTYPES and block is not None and scales is not None and weight.dim() == 2:
        weight, block = _unpacked(weight), _FP4_BLOCK
    elif weight.dtype != torch.float8_e4m3fn or block is None or weight.dim() != 2:
        raise ValueError(
            f"{name} is stored as {weight.dtype}; expected floats, or FP8 with a quantization_config"
        )
    blocks = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
    if scales is None or list(scales.shape) != blocks:
        raise ValueError(f"{name}{SCALE} must have shape {blocks}, got {checks.describe(scales)}")
    if scales.dtype == torch.uint8:  # exponents, from a writer that lacks their dtype
        scales = scales.view(torch.float8_e8m0fnu)
    rows, columns = (
        torch.arange(size, device="cpu") // step for size, step in zip(weight.shape, block, strict=True)
    )
    return weight.float().mul_(scales.float()[rows][:, columns])
