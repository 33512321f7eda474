"""Reads the tensors of a safetensors checkpoint, memory-mapped."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from models.loading.config import CONFIG, GPTQ_CONFIG, read_json
from models.loading.source import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FUSED_EXPERTS = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")


def read_tensors(source: Source, file: str | None = None) -> dict[str, Tensor]:
    """Map the tensors, reading no data yet. `file` names weights or an index with an unusual name."""
    candidates = [SINGLE, INDEX] if file is None else [_inside("config.json", str(file))]
    folder = source.fetch(candidates)
    found = [folder / name for name in candidates if (folder / name).is_file()]
    if not found and file is None and (own := _named_by_autogptq(source)):
        return read_tensors(source, own)
    if not found:
        raise FileNotFoundError(f"{source.name} has no {' or '.join(candidates)}{source.instead()}")
    tensors = _read_shards(source, found[0]) if found[0].suffix == ".json" else read_file(found[0])
    if len(found) == 2 and source.is_folder:
        _check_same_shards(source, found[1], tensors)
    return tensors


def weight_files(source: Source) -> list[str]:
    """List every name under which `read_tensors` might find the weights, or their index."""
    path = source.fetch([CONFIG]) / CONFIG
    own = read_json(path).get("transformers_weights") if path.is_file() else None
    return [str(name) for name in (SINGLE, INDEX, own, _named_by_autogptq(source)) if name]


def listed_names(source: Source) -> list[str]:
    """List the tensors that the index names, if the weights are in shards. None of them is downloaded."""
    folder = source.fetch([INDEX])
    is_sharded = (folder / INDEX).is_file() and not (folder / SINGLE).is_file()
    return list(_weight_map(folder / INDEX)) if is_sharded else []


def _named_by_autogptq(source: Source) -> str | None:
    """Return AutoGPTQ's own name for the weights, such as `gptq_model-4bit-128g.safetensors`."""
    path = source.fetch([GPTQ_CONFIG]) / GPTQ_CONFIG
    stem = read_json(path).get("model_file_base_name") if path.is_file() else None
    return _inside(GPTQ_CONFIG, f"{stem}.safetensors") if stem else None


def read_file(path: Path) -> dict[str, Tensor]:
    """Packed words get a mapping of their own, which ends once they are repacked, and frees their pages."""
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
        if words := [name for name, tensor in tensors.items() if tensor.dtype == torch.int32]:
            with safe_open(path, framework="pt") as file:
                tensors |= {name: file.get_tensor(name) for name in words}
        return tensors
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


def _weight_map(index: Path) -> dict[str, object]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} must have a weight_map from tensor names to files")
    return weight_map


def _read_shards(source: Source, index: Path) -> dict[str, Tensor]:
    weight_map = _weight_map(index)
    shards = sorted({_inside(index, str(shard)) for shard in weight_map.values()})
    folder = source.fetch(shards)
    copies: dict[str, dict[str, Tensor]] = {}  # of each tensor, by shard
    for shard in shards:
        if not (folder / shard).is_file():
            raise FileNotFoundError(f"the shard {shard} that {index.name} names is missing from {folder}")
        for name, tensor in read_file(folder / shard).items():
            copies.setdefault(name, {})[shard] = tensor
    tensors = {}
    for name, by_shard in copies.items():
        shard = next(iter(by_shard)) if len(by_shard) == 1 else str(weight_map.get(name))
        if shard not in by_shard:
            raise ValueError(f"{name} is in {' and '.join(by_shard)}, and {index} does not say which counts")
        tensors[name] = by_shard[shard]
    return tensors


def _inside(origin: Path | str, file: str) -> str:
    path = PureWindowsPath(file)  # It knows the roots and the separators of every system.
    if path.anchor or ".." in path.parts:
        raise ValueError(f"{origin} names {file!r}, which is outside the checkpoint's folder")
    return file


def _check_same_shards(source: Source, index: Path, single: Mapping[str, Tensor]) -> None:
    """Saving shards over a single file leaves that file in place, with the weights of the earlier save."""
    try:
        sharded = _read_shards(source, index)
    except (FileNotFoundError, ValueError):  # the other way round leaves an index without its shards
        return
    for name, tensor in sharded.items():
        other = single.get(name)
        if other is not None and (other.dtype != tensor.dtype or not torch.equal(other, tensor)):
            raise ValueError(
                f"{source.name} has both {SINGLE} and the shards of {INDEX}, and they differ in {name}; "
                "remove the older of the two"
            )


def per_expert(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return views of each expert's matrices, if `tensor` stacks those of all experts."""
    match = FUSED_EXPERTS.fullmatch(name)
    if match is None or tensor.dim() != 3:
        return {name: tensor}
    prefix, stack, suffix = match.groups("")
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else ("down_proj",)
    if suffix and tensor.shape[1] == 1:  # one row of scales for both parts
        tensor = tensor.expand(-1, len(parts), -1)
    return {
        f"{prefix}.{number}.{part}.weight{suffix}": matrix
        for number, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.tensor_split(len(parts)), strict=True)
    }
