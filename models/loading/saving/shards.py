"""Turns a model's weights into the tensors of a checkpoint's files, one file at a time."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES
from layers.quantization.tensor import QuantizedTensor
from models.decoder import CausalLM
from models.families import FAMILIES
from models.loading.assign import keeps_dtype
from models.loading.key_mapping import HEAD, unwrapped
from models.loading.saving import ranks
from models.loading.saving.compressed import Packer

SHARD_BYTES = 5 * 10**9  # the most that a save copies at a time, unless one tensor is larger
_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.weight")


class _Entry(NamedTuple):
    """Stands for tensors that go into one file, and that are made only when it is written."""

    nbytes: int
    make: Callable[[], dict[str, Tensor]]


def weights_of(model: CausalLM) -> dict[str, Tensor]:
    """Return the model's own tensors, so that tied ones are one object and quantized ones stay small."""
    weights = {unwrapped(name): x for name, x in model.state_dict(keep_vars=True).items()}
    for name, weight in weights.items():
        if not (type(weight) in (*PLAIN_TYPES, QuantizedTensor) or ranks.is_sharded(weight)):
            raise ValueError(f"{name} is a {type(weight).__name__}, but only plain tensors can be saved")
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device, and has no values to save")
    return weights


def main_dtype(weights: Mapping[str, Tensor], config: Any) -> str:
    """Name the dtype that transformers will give all weights. It must hold a merged adapter's matrices."""
    family = FAMILIES[config.model_type]
    floats = [
        x
        for name, x in weights.items()
        if x.is_floating_point() and not isinstance(x, QuantizedTensor) and not keeps_dtype(name, family)
    ]
    dtypes = {x.dtype for x in floats if x.dim() == 2} or {x.dtype for x in floats}
    return str(functools.reduce(torch.promote_types, dtypes)).removeprefix("torch.")


def with_stored_names(weights: Mapping[str, Tensor], config: Any, has_tower: bool) -> dict[str, Tensor]:
    """Spell the names as transformers reads them, and leave out a tied head."""
    renames = FAMILIES[config.model_type].saved_renames
    renames += ((r"^model\.", "model.language_model."),) if has_tower else ()
    stored = {}
    for name, weight in weights.items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if name != HEAD or not config.tie_word_embeddings:
            stored[name] = weight
        if has_tower and isinstance(weight, QuantizedTensor) and _EXPERT.fullmatch(name):
            raise ValueError(
                f"the quantized experts of a {config.model_type} model cannot be saved, since transformers "
                "would take random ones instead; model.requires_grad_() turns them into floats"
            )
    return stored


def split(
    weights: Mapping[str, Tensor], packer: Packer, config: Any
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each file's name and its tensors, which are contiguous and on the CPU."""
    entries = _entries(weights, packer, config)
    plan = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in plan.filename_to_tensors.items():
        yield file, _writable({part: x for name in names for part, x in entries[name].make().items()})


def _entries(weights: Mapping[str, Tensor], packer: Packer, config: Any) -> dict[str, _Entry]:
    stacks: dict[str, list[Tensor]] = {}
    stacked = config.model_type in FAMILIES[config.model_type].stacked_experts and not any(
        isinstance(weights[name], QuantizedTensor)  # their layout has no stacks
        for name in filter(_EXPERT.fullmatch, weights)
    )
    entries = {}
    for name, weight in weights.items():
        if isinstance(weight, QuantizedTensor):
            entries[name] = _Entry(weight.nbytes, functools.partial(packer.parts, name, weight))
        elif stacked and (match := _EXPERT.fullmatch(name)):
            stack = f"{match[1]}.{'down_proj' if match[2] == 'down' else 'gate_up_proj'}"
            if match[2] != "up":  # each expert's gate comes first, whatever the order of the modules
                stacks.setdefault(stack, []).append(weight)
            if match[2] == "gate":
                stacks[stack].append(weights[name.removesuffix("gate_proj.weight") + "up_proj.weight"])
        else:
            entries[name] = _Entry(weight.nbytes, functools.partial(_alone, name, weight))
    for name, matrices in stacks.items():
        make = functools.partial(_stacked, name, matrices, 1 if name.endswith("down_proj") else 2)
        entries[name] = _Entry(sum(x.nbytes for x in matrices), make)
    return entries


def _alone(name: str, weight: Tensor) -> dict[str, Tensor]:
    return {name: ranks.gathered(weight).cpu()}


def _stacked(name: str, matrices: list[Tensor], per_expert: int) -> dict[str, Tensor]:
    rows = torch.cat([ranks.gathered(x).cpu() for x in matrices])
    return {name: rows.unflatten(0, (len(matrices) // per_expert, -1))}


def _writable(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors that safetensors refuses: strided ones, and those that two modules share."""
    seen = set()
    for name, tensor in tensors.items():
        tensors[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    return tensors
