"""Finds LoRA adapters as PEFT saves them, checks their settings, and says which base they belong to."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from models.loading import safetensors_io
from models.loading.config import CONFIG, read_json
from models.loading.lora_updates import SETTINGS, AdapterWeights
from models.loading.source import Source

AdapterChoice = str | os.PathLike[str] | Literal[False] | None
_WEIGHTS = "adapter_model.safetensors"
FILES = SETTINGS, _WEIGHTS
# Each variant of LoRA has a switch or a config of its own, so those still to come are refused too.
_VARIANTS = re.compile(
    r"use_(?!rslora|dora).+|(?!eva_|runtime_).+_config|lora_bias|layer_replication|alora_invocation_tokens"
)
# PiSSA and its kin change the base weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass
class Adapter:
    source: Source
    base: Source
    settings: dict[str, Any]

    def stored(self) -> dict[str, Tensor]:
        """Map the adapter's tensors, reading no data yet."""
        path = self.source.fetch([_WEIGHTS]) / _WEIGHTS
        if not path.is_file():
            pickled = "pickled weights such as adapter_model.bin are never read"
            raise FileNotFoundError(f"{self.source.name} has {SETTINGS} but no {_WEIGHTS}; {pickled}")
        return safetensors_io.read_file(path)

    def weights_for(self, shapes: Mapping[str, torch.Size], config: Any) -> AdapterWeights:
        return AdapterWeights(self.stored(), self.settings, self.base.name, shapes, config)


class Origin(NamedTuple):
    """Names a model's base checkpoint, and the adapter to merge into its weights."""

    base: Source
    adapter: Adapter | None

    def sources(self) -> list[Source]:
        """The adapter comes first, since its tokenizer and generation config replace those of the base."""
        return [self.base] if self.adapter is None else [self.adapter.source, self.base]


def find_origin(source: Source, adapter: AdapterChoice = None) -> Origin:
    """Settle what `source` and `load`'s `adapter` stand for together. No weights are fetched."""
    if adapter is None:
        return _default_origin(source)
    if adapter is not False and (not isinstance(adapter, str | os.PathLike) or not os.fspath(adapter)):
        raise ValueError(f"adapter must be a folder, a Hub name, False or None, got {adapter!r}")
    is_adapter_alone = _has_settings(source) and not source.holds_any(safetensors_io.weight_files(source))
    base = _named_base(source) if is_adapter_alone else source
    if adapter is False:
        return Origin(base, None)
    chosen = Source(adapter, None)
    if chosen.is_same_as(source):
        chosen = source  # at its revision
    elif is_adapter_alone:
        raise ValueError(
            f"{source.name} is an adapter itself, and two are not stacked; "
            f"load its base {base.name} with adapter={chosen.name!r}"
        )
    return Origin(base, Adapter(chosen, base, _checked_settings(chosen)))


def _default_origin(source: Source) -> Origin:
    """Only a folder's own weights count. An adapter on the Hub goes onto the base that it names."""
    folder = source.fetch([SETTINGS, CONFIG])
    if not any((folder / file).is_file() for file in FILES):
        return Origin(source, None)
    may_be_base = source.is_folder or _settings(source).get("base_model_name_or_path") == source.name
    if may_be_base and source.holds_any(safetensors_io.weight_files(source)):
        raise ValueError(
            f"{source.name} has both weights and an adapter, and nothing says whether it is merged into them "
            f"already; pass adapter={source.name!r} (--adapter {source.name}) to apply it, "
            "or adapter=False (--adapter none) to load the weights as they are"
        )
    settings, base = _checked_settings(source), _named_base(source)
    return Origin(base, Adapter(source, base, settings))


def _has_settings(source: Source) -> bool:
    return (source.fetch([SETTINGS, CONFIG]) / SETTINGS).is_file()


def _settings(source: Source) -> dict[str, Any]:
    path = source.fetch([SETTINGS, CONFIG]) / SETTINGS
    if not path.is_file():
        found = f"{_WEIGHTS} but " if path.with_name(_WEIGHTS).is_file() else ""
        raise FileNotFoundError(f"{source.name} has {found}no {SETTINGS} to say how an adapter applies")
    return read_json(path)


def _checked_settings(source: Source) -> dict[str, Any]:
    """Refuse the settings of anything but LoRA and DoRA."""
    settings, file = _settings(source), f"{SETTINGS} of {source.name}"
    checks.one_of(f"peft_type in {file}", settings.get("peft_type"), ("LORA",))
    refused = [name for name, value in settings.items() if value and _VARIANTS.fullmatch(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(
            f"{file} sets {refused[0]} to {settings[refused[0]]!r}, but only LoRA and DoRA are "
            "supported; merge the adapter with PEFT's merge_and_unload(), and load the saved result"
        )
    for name in ("target_parameters", "modules_to_save"):
        names = settings.get(name) or []
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise ValueError(f"{name} in {file} must be a list of names, got {names!r}")
    return settings


def _named_base(source: Source) -> Source:
    settings = _settings(source)
    name = settings.get("base_model_name_or_path")
    try:
        is_folder = isinstance(name, str) and Path(name).expanduser().is_dir()
        base = Source(name or "", None if is_folder else settings.get("revision"))
        if _has_settings(base):
            raise ValueError(f"it holds an adapter too; load a base with adapter={source.name!r}")
    except (ValueError, OSError) as error:
        raise type(error)(
            f"{source.name} is an adapter, and its base_model_name_or_path {name!r} cannot be used: {error}"
        ) from error
    return base
