"""Reads LoRA adapters as PEFT saves them: which base they belong to, and what they add to its weights."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers.quantization.tensor import expanded
from models.loading import key_mapping, safetensors_io
from models.loading.config import CONFIG, read_json
from models.loading.source import Source

AdapterChoice = str | os.PathLike[str] | Literal[False] | None
FILES = _SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Each variant of LoRA has a switch or a config of its own, so those still to come are refused too.
_VARIANTS = re.compile(
    r"use_(?!rslora).+|(?!eva_|runtime_).+_config|lora_bias|layer_replication|target_parameters"
    r"|trainable_token_indices|alora_invocation_tokens"
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kin change the base weights


class Update(NamedTuple):
    """Adds `scale * left @ right`, from `[rows, rank]` and `[rank, columns]`."""

    left: Tensor
    right: Tensor
    scale: float

    def added_to(self, weight: Tensor) -> Tensor:
        wide = torch.promote_types(weight.dtype, torch.float32)
        return torch.addmm(expanded(weight, wide), self.left.to(wide), self.right.to(wide), alpha=self.scale)


@dataclass
class Adapter:
    source: Source
    base: Source
    settings: dict[str, Any]

    def stored(self) -> dict[str, Tensor]:
        """Return the adapter's tensors, under their names in the model that it was trained on."""
        path = self.source.fetch([_WEIGHTS]) / _WEIGHTS
        if not path.is_file():
            pickled = "pickled weights such as adapter_model.bin are never read"
            raise FileNotFoundError(f"{self.source.name} has {_SETTINGS} but no {_WEIGHTS}; {pickled}")
        return {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for name, tensor in safetensors_io.read_file(path).items()
        }

    def read(
        self, tensors: dict[str, Any], shapes: Mapping[str, torch.Size], config: Any
    ) -> dict[str, Update]:
        """Return each weight's update. Tensors that the adapter stores whole replace those in `tensors`."""
        stored, file = self.stored(), f"{_WEIGHTS} of {self.source.name}"
        factors: dict[str, dict[str, Tensor]] = {}
        trained_as: dict[str, str] = {}
        for name, origin in key_mapping.stored_names(stored, shapes, config).items():
            match, tensor = _FACTOR.fullmatch(name), stored[origin]
            if match and len(shapes.get(f"{match[1]}.weight", ())) == 2:
                # An embedding's table is the transpose of a linear layer's matrix.
                side = "left" if match[2] == "B" or match[3] == "A" else "right"
                factors.setdefault(match[1], {})[side] = tensor.t() if match[3] else tensor
                trained_as[match[1]] = key_mapping.unwrapped(origin).rpartition(".lora_")[0]
            elif name in shapes:
                tensors[name] = tensor.clone()  # or the next save of the adapter would change the model
            else:
                raise ValueError(f"{file} has the tensor {name}, which fits no weight of {self.base.name}")
        if not factors:
            raise ValueError(f"{file} holds no LoRA matrices")
        return {
            f"{module}.weight": self._update(trained_as[module], pair, shapes[f"{module}.weight"])
            for module, pair in factors.items()
        }

    def _update(self, module: str, pair: Mapping[str, Tensor], shape: torch.Size) -> Update:
        """`module` is the name that PEFT matched its patterns against, which may not be ours."""
        rank = checks.integer(f"r in {_SETTINGS}", self._setting("r", "rank_pattern", module))
        alpha = self._setting("lora_alpha", "alpha_pattern", module)
        alpha = checks.positive(f"lora_alpha in {_SETTINGS}", alpha, or_zero=True)
        found = [list(pair[side].shape) for side in ("left", "right") if side in pair]
        if found != (needed := [[shape[0], rank], [rank, shape[1]]]):
            raise ValueError(
                f"the adapter's matrices for {module} have the shapes {found}, "
                f"but {self.base.name} at rank {rank} needs {needed}"
            )
        scale = alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)
        return Update(pair["left"], pair["right"], scale)

    def _setting(self, name: str, exceptions: str, module: str) -> Any:
        """The first pattern that matches the end of the module's name overrides the general value."""
        patterns = self.settings.get(exceptions) or {}
        try:
            for pattern, value in patterns.items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
        except (AttributeError, re.error) as error:
            raise ValueError(
                f"{exceptions} in {_SETTINGS} must map regular expressions to numbers, got {patterns!r}"
            ) from error
        return self.settings.get(name, 8)  # PEFT's default for both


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
    return Origin(base, Adapter(chosen, base, _plain_settings(chosen)))


def _default_origin(source: Source) -> Origin:
    """Only a folder's own weights count. An adapter on the Hub goes onto the base that it names."""
    folder = source.fetch([_SETTINGS, CONFIG])
    if not any((folder / file).is_file() for file in FILES):
        return Origin(source, None)
    may_be_base = source.is_folder or _settings(source).get("base_model_name_or_path") == source.name
    if may_be_base and source.holds_any(safetensors_io.weight_files(source)):
        raise ValueError(
            f"{source.name} has both weights and an adapter, and nothing says whether it is merged into them "
            f"already; pass adapter={source.name!r} (--adapter {source.name}) to apply it, "
            "or adapter=False (--adapter none) to load the weights as they are"
        )
    settings, base = _plain_settings(source), _named_base(source)
    return Origin(base, Adapter(source, base, settings))


def _has_settings(source: Source) -> bool:
    return (source.fetch([_SETTINGS, CONFIG]) / _SETTINGS).is_file()


def _settings(source: Source) -> dict[str, Any]:
    path = source.fetch([_SETTINGS, CONFIG]) / _SETTINGS
    if not path.is_file():
        found = f"{_WEIGHTS} but " if path.with_name(_WEIGHTS).is_file() else ""
        raise FileNotFoundError(f"{source.name} has {found}no {_SETTINGS} to say how an adapter applies")
    return read_json(path)


def _plain_settings(source: Source) -> dict[str, Any]:
    """Refuse the settings of anything but plain LoRA."""
    settings, file = _settings(source), f"{_SETTINGS} of {source.name}"
    checks.one_of(f"peft_type in {file}", settings.get("peft_type"), ("LORA",))
    refused = [name for name, value in settings.items() if value and _VARIANTS.fullmatch(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(
            f"{file} sets {refused[0]} to {settings[refused[0]]!r}, but only plain LoRA is "
            "supported; merge the adapter with PEFT's merge_and_unload(), and load the saved result"
        )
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
