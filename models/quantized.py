"""Published quantized formats: what the config declares, and how stored values become weights."""

from typing import Any

import torch
from torch import Tensor

from layers import checks
from layers.backends.quantized import QuantizedTensor
from layers.quantize import from_blocks

SCALE = "_scale_inv"
# DeepSeek-V4's experts: two E2M1 values a byte, the first in its low half, and a scale for every 32 of a row.
_FP4_DTYPES, _FP4_BLOCK = (torch.int8, torch.float4_e2m1fn_x2), (1, 32)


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


def gather(tensors: dict[str, Tensor], block: tuple[int, int] | None) -> None:
    """Replaces the stored parts of each quantized weight with one `QuantizedTensor`."""
    for name, tensor in list(tensors.items()):
        if name + SCALE in tensors or (tensor.dtype == torch.float8_e4m3fn and name.endswith(".weight")):
            scales = tensors.pop(name + SCALE, None)
            if tensor.dtype not in checks.FLOAT_DTYPES:
                tensors[name] = _block_scaled(name, tensor, scales, block)
            # Without a quantization_config, such scales are what a dequantizer left behind.
            elif block is not None:
                raise ValueError(
                    f"{name} is stored as {tensor.dtype}, yet has the FP8 scales {name}{SCALE}; "
                    "if they are applied already, remove quantization_config from config.json"
                )


def _block_scaled(
    name: str, weight: Tensor, scales: Tensor | None, block: tuple[int, int] | None
) -> QuantizedTensor:
    if weight.dtype not in (torch.float8_e4m3fn, *_FP4_DTYPES) or block is None or weight.dim() != 2:
        raise ValueError(
            f"{name} is stored as {weight.dtype}; expected floats, or FP8 with a quantization_config"
        )
    code, (rows, columns) = "fp8", weight.shape
    if weight.dtype in _FP4_DTYPES:
        code, columns, block = "fp4", 2 * columns, _FP4_BLOCK
    blocks = [-(-rows // block[0]), -(-columns // block[1])]
    if scales is None or list(scales.shape) != blocks:
        raise ValueError(f"{name}{SCALE} must have shape {blocks}, got {checks.describe(scales)}")
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    return from_blocks(code, weight.view(torch.uint8), scales, None, block, columns)
