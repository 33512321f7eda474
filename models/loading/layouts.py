"""Adapts published checkpoints, which differ from our models in some names and in how tensors are cut."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from models.families import FAMILIES
from models.loading.safetensors_io import FUSED_EXPERTS, per_expert

TABLE = re.compile(r"(.+\.ngram_embedding)\.(shard_(\d+)\.)?weight")


def respelled(name: str, model_type: str) -> str:
    """Apply the family's renames to a name without its prefix, such as `layers.0.attn.wq_a.weight`."""
    for pattern, replacement in FAMILIES[model_type].renames:
        name = re.sub(pattern, replacement, name)
    return name


def with_separate_experts(stored: Mapping[str, Tensor], config: Any) -> dict[str, Tensor]:
    """Cut each stack of experts into views, so that nothing is read."""
    tensors, may_be_transposed = {}, config.model_type in FAMILIES[config.model_type].transposed_experts
    for name, tensor in stored.items():
        stack = FUSED_EXPERTS.fullmatch(name) if may_be_transposed else None
        if stack and tensor.dim() == 3 and _is_transposed(stored, stack[1], config.hidden_size):
            tensor = tensor.mT
        tensors.update(per_expert(name, tensor))
    return tensors


def _is_transposed(stored: Mapping[str, Tensor], experts: str, hidden_size: int) -> bool:
    """One of the two stacks may be square, but never both."""
    axes = {f"{experts}.gate_up_proj": slice(2, 3), f"{experts}.down_proj": slice(1, 2)}
    return any(stored[name].shape[axis] != (hidden_size,) for name, axis in axes.items() if name in stored)


def reshard_tables(tensors: dict[str, Tensor], shapes: Mapping[str, torch.Size]) -> None:
    """Cut each n-gram table as the config says, if it is stored whole or in other pieces."""
    wanted, found = _shards(shapes), _shards(tensors)
    for table, names in wanted.items():
        rows = [shapes[name][0] for name in names]
        pieces = [
            tensors[name] for name in found.get(table, ()) if tensors[name].shape[1:] == shapes[names[0]][1:]
        ]
        if sum(map(len, pieces)) == sum(rows) and list(map(len, pieces)) != rows:
            pieces = list((pieces[0] if len(pieces) == 1 else torch.cat(pieces)).split(rows))
        if list(map(len, pieces)) == rows:
            for name in found[table]:
                del tensors[name]
            tensors.update(zip(names, pieces, strict=True))


def _shards(names: Mapping[str, object]) -> dict[str, list[str]]:
    """List the names of each table's shards, in order."""
    tables: dict[str, list[str]] = {}
    for match in sorted(filter(None, map(TABLE.fullmatch, names)), key=lambda match: int(match[3] or 0)):
        tables.setdefault(match[1], []).append(match[0])
    return tables
