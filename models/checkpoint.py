"""The tensors of a safetensors checkpoint, memory-mapped and under one spelling of their names."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from layers import checks
from models.config import read_json
from models.source import Source

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
SCALE = "_scale_inv"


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


def read_tensors(source: Source) -> dict[str, Tensor]:
    """No data is read until a tensor is used."""
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(source):
        try:
            with safe_open(path, framework="pt") as file:
                names = file.keys()
                if twice := tensors.keys() & names:
                    raise ValueError(f"{path} repeats the tensor {min(twice)} of another shard")
                for name in names:
                    tensors.update(per_expert(name, file.get_tensor(name)))
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error
    return tensors


def _weight_files(source: Source) -> list[Path]:
    folder = source.fetch([_SINGLE, _INDEX])
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(
            f"{source.name} has neither {_SINGLE} nor {_INDEX}; pickled weights are never read"
        )
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{folder / _INDEX} must have a weight_map from tensor names to files")
    shards = sorted(set(map(str, weight_map.values())))
    for shard in shards:
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ValueError(f"{folder / _INDEX} names {shard!r}, which is outside the checkpoint's folder")
    folder = source.fetch(shards)
    for shard in shards:
        if not (folder / shard).is_file():
            raise FileNotFoundError(f"the shard {shard} that {_INDEX} names is missing from {folder}")
    return [folder / shard for shard in shards]


def per_expert(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Views of each expert's matrices, if `tensor` stacks those of all experts."""
    match = _FUSED_EXPERTS.fullmatch(name)
    if match is None or tensor.dim() != 3:
        return {name: tensor}
    prefix, kind, suffix = match.groups("")
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else ("down_proj",)
    return {
        f"{prefix}.{number}.{part}.weight{suffix}": matrix
        for number, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.tensor_split(len(parts)), strict=True)
    }


def dequantize(name: str, weight: Tensor, scales: Tensor | None, block: tuple[int, int] | None) -> Tensor:
    """A block-scaled FP8 matrix in float32."""
    if weight.dtype != torch.float8_e4m3fn or block is None or weight.dim() != 2:
        raise ValueError(
            f"{name} is stored as {weight.dtype}; expected floats, or FP8 with a quantization_config"
        )
    blocks = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
    if scales is None or list(scales.shape) != blocks:
        raise ValueError(f"{name}{SCALE} must have shape {blocks}, got {checks.describe(scales)}")
    rows, columns = (
        torch.arange(size, device="cpu") // step for size, step in zip(weight.shape, block, strict=True)
    )
    return weight.float().mul_(scales.float()[rows][:, columns])
