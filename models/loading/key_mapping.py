"""Brings stored tensors under the model's names, and checks that they are all that it needs and no more."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from models.families import FAMILIES
from models.loading.layouts import respelled
from models.loading.source import first_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Wrappers that may stand anywhere in a name: DistributedDataParallel's `module`, and the private members of
# torch.compile, FSDP, activation checkpointing and Lightning.
_WRAPPERS = re.compile(r"(?<![^.])(module|_\w+)\.")
_PREFIX = re.compile(r"((?:[^.]+\.)*?)(?:layers\.\d+|embed_tokens|(lm_head))\.")
# Tensors that take no part in the logits of a text: derived ones or a trainer's bookkeeping, and other parts.
_DERIVED = re.compile(r".*\.(inv_freq|cos_cached|sin_cached|position_ids|_extra_state)")
_OTHER_PARTS = re.compile(
    r"v_head|value_head|score|classifier|qa_outputs|medusa_head|mtp"  # other heads on the same decoder
    r"|visual|vision_tower|vision_model|mm_projector|multi_modal_projector"
)


def renamed(stored: Mapping[str, Tensor], names: Collection[str], config: Any) -> dict[str, Tensor]:
    """Return `stored` under the model's `names`, and without harmless leftovers."""
    return {name: stored[origin] for name, origin in stored_names(stored, names, config).items()}


def stored_names(stored: Mapping[str, Tensor], names: Collection[str], config: Any) -> dict[str, str]:
    """Map the model's name for each tensor that is no leftover to the name that it has in `stored`."""
    origins: dict[str, str] = {}
    for origin, name in _own_names(stored, names, config).items():
        tensor = stored[origin]
        if name not in names and _is_leftover(name, tensor, config):
            continue
        if name in origins and not torch.equal(stored[origins[name]], tensor):
            raise ValueError(f"the checkpoint has both {origins[name]} and {origin}, and they differ")
        origins[name] = origin
    return origins


def of_other_parts(stored: Collection[str], names: Collection[str], config: Any) -> frozenset[str]:
    """Return the stored names of vision towers, prediction layers and other heads, which no model holds."""
    own = _own_names(stored, names, config)
    return frozenset(
        origin for origin in stored if origin not in names and _is_other_part(own[origin], config)
    )


def unwrapped(name: str) -> str:
    """Remove what training wrappers add to a tensor's name."""
    return _WRAPPERS.sub("", name)


def _module_of(name: str) -> str:
    """Return the top of a tensor's path, such as `model.layers`, `model.norm` or `lm_head`."""
    return ".".join(name.split(".")[: 2 if name.startswith("model.") else 1])


def _own_names(stored: Collection[str], names: Collection[str], config: Any) -> dict[str, str]:
    """Give each stored name our spelling, whatever modules held the decoder when it was saved.

    A name that lies in none of the model's modules stays as it is stored, for an error to show.
    """
    modules, holders = {_module_of(name) for name in names}, _holders(stored)
    own = {}
    for origin in stored:
        bare = ".".join(itertools.dropwhile(holders.__contains__, unwrapped(origin).split(".")))
        name = respelled(bare, config.model_type)
        spellings = (name, f"model.{name}")
        unknown = name if _OTHER_PARTS.fullmatch(name.partition(".")[0]) else origin
        own[origin] = next((x for x in spellings if _module_of(x) in modules), unknown)
    return own


def _holders(stored: Collection[str]) -> set[str]:
    """Name the modules above the decoder, which are the prefix that most of its tensors have.

    Only one prefix counts, so that a teacher's or a draft model's tensors are never taken for its own.
    """
    votes: Counter[tuple[bool, str]] = Counter()
    for match in filter(None, (_PREFIX.match(unwrapped(name)) for name in stored)):
        if not any(map(_OTHER_PARTS.fullmatch, match[1].split("."))):
            votes[match[2] is None, match[1]] += 1
    # The head lies above the decoder, so its prefix serves only where nothing else is stored.
    _, prefix = max(votes, key=lambda vote: (vote[0], votes[vote]), default=(False, ""))
    return {"model", "language_model", *prefix.split(".")}


def _is_other_part(name: str, config: Any) -> bool:
    layer = re.match(r"model\.layers\.(\d+)\.", name)
    if (
        layer
        and config.model_type in FAMILIES[config.model_type].prediction_layers
        and int(layer[1]) >= config.num_hidden_layers
    ):
        return True
    return _OTHER_PARTS.fullmatch(name.partition(".")[0]) is not None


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
