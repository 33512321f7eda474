"""Brings stored tensors under the model's names, and checks that they are all that it needs and no more."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from models.families import FAMILIES
from models.loading.layouts import respelled
from models.loading.source import first_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# What torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to the names.
_WRAPPERS = re.compile(r"^module\.|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Tensors that take no part in the logits of a text: derived ones or a trainer's bookkeeping, and other parts.
_DERIVED = re.compile(r".*\.(inv_freq|cos_cached|sin_cached|position_ids|_extra_state)")
_OTHER_PARTS = re.compile(
    r"""
    (model\.)?(
        v_head|value_head|score|classifier|qa_outputs|medusa_head|mtp  # other heads on the same decoder
        | visual|vision_tower|vision_model|mm_projector|multi_modal_projector
    )\..*
    """,
    re.VERBOSE,
)


def renamed(stored: Mapping[str, Tensor], names: Collection[str], config: Any) -> dict[str, Tensor]:
    """Return `stored` under the model's `names`, and without harmless leftovers."""
    return {name: stored[origin] for name, origin in stored_names(stored, names, config).items()}


def stored_names(stored: Mapping[str, Tensor], names: Collection[str], config: Any) -> dict[str, str]:
    """Map the model's name for each tensor that is no leftover to the name that it has in `stored`."""
    modules = {_module_of(name) for name in names}
    origins: dict[str, str] = {}
    for origin, tensor in stored.items():
        name = _own_name(origin, modules, config.model_type)
        if name not in names and _is_leftover(name, tensor, config):
            continue
        if name in origins and not torch.equal(stored[origins[name]], tensor):
            raise ValueError(f"the checkpoint has both {origins[name]} and {origin}, and they differ")
        origins[name] = origin
    return origins


def of_other_parts(stored: Collection[str], names: Collection[str], config: Any) -> frozenset[str]:
    """Return the stored names of vision towers, prediction layers and other heads, which no model holds."""
    modules = {_module_of(name) for name in names}
    return frozenset(
        origin
        for origin in stored
        if origin not in names and _is_other_part(_own_name(origin, modules, config.model_type), config)
    )


def unwrapped(name: str) -> str:
    """Remove what training wrappers add to a tensor's name."""
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))  # twice, since either may hold the other


def _module_of(name: str) -> str:
    """Return the top of a tensor's path, such as `model.layers`, `model.norm` or `lm_head`."""
    return ".".join(name.split(".")[: 2 if name.startswith("model.") else 1])


def _own_name(name: str, modules: Collection[str], model_type: str) -> str:
    """The bare decoder saves its tensors without `model.`, and a wrapper round the model with one more."""
    name = respelled(unwrapped(name), model_type)
    spellings = (name, f"model.{name}", name.removeprefix("model."))
    return next((spelling for spelling in spellings if _module_of(spelling) in modules), name)


def _is_other_part(name: str, config: Any) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    if (
        layer
        and config.model_type in FAMILIES[config.model_type].prediction_layers
        and int(layer[1]) >= config.num_hidden_layers
    ):
        return True
    return _OTHER_PARTS.fullmatch(name) is not None


def _is_leftover(name: str, tensor: Tensor, config: Any) -> bool:
    if _is_other_part(name, config) or _DERIVED.fullmatch(name):
        return True
    if ".lora_" in name:  # an empty one is a save that went wrong
        return False
    return tensor.numel() == 0 or (name.endswith(".bias") and not tensor.float().any())


def share_tied(tensors: dict[str, Any], config: Any) -> None:
    """A tied checkpoint may store either matrix."""
    if config.tie_word_embeddings:
        for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
            if other in tensors:
                tensors.setdefault(name, tensors[other])


def check(tensors: Mapping[str, torch.Size], shapes: Mapping[str, torch.Size]) -> None:
    """Check the names and shapes of the stored `tensors` against the model's."""
    missing = [name for name in shapes if name not in tensors]
    unused = [name for name in tensors if name not in shapes]
    if missing == [HEAD] and not unused:
        raise ValueError(
            f"the checkpoint lacks the tensor {HEAD}, and its config does not set tie_word_embeddings: "
            "it holds a decoder without its output head"
        )
    if missing:
        found = f", and has {first_of(unused)} instead" if unused else ""
        raise ValueError(f"the checkpoint lacks the tensor {first_of(missing)}{found}")
    if unused:
        raise ValueError(
            f"the checkpoint has the tensor {first_of(unused)}, which a model of this config would not use"
        )
    for name, shape in shapes.items():
        if tensors[name] != shape:
            raise ValueError(f"{name} has shape {list(tensors[name])}, but the config needs {list(shape)}")
