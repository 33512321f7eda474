"""LoRA adapters as PEFT saves them: which base they belong to, and what they add to its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers import checks
from layers.backends.quantized import expanded
from models import checkpoint, reconcile
from models.config import CONFIG, read_json
from models.source import Source

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# Each variant of LoRA has a switch or a config of its own, so those still to come are refused too.
_VARIANTS = re.compile(
    r"use_(?!rslora).+|(?!eva_|runtime_).+_config|lora_bias|layer_replication|target_parameters"
    r"|trainable_token_indices|alora_invocation_tokens"
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and its kin change the base weights


class Update(NamedTuple):
    """`scale * left @ right`, from `[rows, rank]` and `[rank, columns]`."""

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

    def read(
        self, tensors: dict[str, Any], shapes: Mapping[str, torch.Size], config: Any
    ) -> dict[str, Update]:
        """The update of each weight. Tensors that the adapter stores whole replace those in `tensors`."""
        path = self.source.fetch([_WEIGHTS]) / _WEIGHTS
        if not path.is_file():
            pickled = "pickled weights such as adapter_model.bin are never read"
            raise FileNotFoundError(f"{self.source.name} has {_SETTINGS} but no {_WEIGHTS}; {pickled}")
        stored = {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
            for name, tensor in checkpoint.read_file(path).items()
        }
        factors: dict[str, dict[str, Tensor]] = {}
        for name, tensor in reconcile.renamed(stored, shapes, config).items():
            match = _FACTOR.fullmatch(name)
            if match and len(shapes.get(f"{match[1]}.weight", ())) == 2:
                # An embedding's table is the transpose of a linear layer's matrix.
                side = "left" if match[2] == "B" or match[3] == "A" else "right"
                factors.setdefault(match[1], {})[side] = tensor.t() if match[3] else tensor
            elif name in shapes:
                tensors[name] = tensor
            else:
                raise ValueError(f"{path} has the tensor {name}, which fits no weight of {self.base.name}")
        if not factors:
            raise ValueError(f"{path} holds no LoRA matrices")
        return {
            f"{module}.weight": self._update(module, pair, shapes[f"{module}.weight"])
            for module, pair in factors.items()
        }

    def _update(self, module: str, pair: Mapping[str, Tensor], shape: torch.Size) -> Update:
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


def find_adapter(source: Source) -> Adapter | None:
    """The adapter in `source`, if there is one. No weights are fetched."""
    folder = source.fetch([_SETTINGS, CONFIG])
    if not (folder / _SETTINGS).is_file():
        if (folder / _WEIGHTS).is_file():
            raise FileNotFoundError(f"{source.name} has {_WEIGHTS} but no {_SETTINGS} to say how it applies")
        return None
    settings = read_json(folder / _SETTINGS)
    checks.one_of(f"peft_type in {folder / _SETTINGS}", settings.get("peft_type"), ("LORA",))
    refused = [name for name, value in settings.items() if value and _VARIANTS.fullmatch(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(
            f"{folder / _SETTINGS} sets {refused[0]} to {settings[refused[0]]!r}, but only plain LoRA is "
            "supported; merge the adapter with PEFT's merge_and_unload(), and load the saved result"
        )
    return Adapter(source, _base_of(source, folder, settings), settings)


def _base_of(source: Source, folder: Path, settings: Mapping[str, Any]) -> Source:
    """As in transformers, only a folder's own weights count: those on the Hub are often merged already."""
    name = settings.get("base_model_name_or_path")
    has_weights = any((folder / file).is_file() for file in (checkpoint.SINGLE, checkpoint.INDEX))
    if name == source.name or (source.is_folder and has_weights):
        return source
    try:
        is_folder = isinstance(name, str) and Path(name).expanduser().is_dir()
        base = Source(name or "", None if is_folder else settings.get("revision"))
        if (base.fetch([_SETTINGS, CONFIG]) / _SETTINGS).is_file():
            raise ValueError("it holds an adapter too")
    except (ValueError, OSError) as error:
        raise type(error)(
            f"{source.name} is an adapter, and its base_model_name_or_path {name!r} cannot be used: {error}"
        ) from error
    return base
