"""`save_pretrained` checks that a checkpoint can say all that a model is, and then writes it."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from models.decoder import CausalLM, Options
from models.loading import key_mapping
from models.loading.building import shapes_of
from models.loading.config import CONFIG, GENERATION_CONFIG
from models.loading.safetensors_io import INDEX
from models.loading.saving import compressed, configs, ranks, shards
from models.loading.saving.folder import checked_folder, replace_checkpoint


@dataclass
class CheckpointWriter:
    """Saves a model, and remembers what its origin said beyond its weights and its config.

    Attributes:
        options: The model was built with these.
        original_config: Holds the values of `config.json`, which may describe a vision tower too.
        generation_config: Holds the values of `generation_config.json`.
        skipped: Names the origin's tensors that belong to parts which the model does not have.
    """

    options: Options
    original_config: Mapping[str, Any]
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    skipped: frozenset[str] = frozenset()

    def __call__(self, model: CausalLM, folder: str | os.PathLike[str]) -> None:
        self._check_options(model)
        weights = shards.weights_of(model)
        tied = weights.get(key_mapping.HEAD) is weights.get(key_mapping.EMBEDDING)
        values, twin = configs.text_values(model, self.options, tied)
        try:
            key_mapping.check({name: x.shape for name, x in weights.items()}, shapes_of(twin))
        except ValueError as error:
            raise ValueError(f"the model no longer fits its config, so if it were saved, {error}") from error

        values["dtype"] = shards.main_dtype(weights, twin.config)
        values = configs.for_transformers(values, self.original_config)
        weights = shards.with_stored_names(weights, twin.config, has_tower="text_config" in values)
        packer = compressed.Packer(weights, tied)
        if packer.settings is not None:
            values["quantization_config"] = packer.settings
        generation = configs.generation_values(model, self.generation_config)
        documents = {CONFIG: values, GENERATION_CONFIG: generation}
        files = shards.split(weights, packer, twin.config)

        def write() -> None:
            target = checked_folder(folder, self.skipped)
            replace_checkpoint(target, lambda staging: _write_files(staging, documents, files))

        ranks.run_on_first(write, files, weights.values())

    def _check_options(self, model: CausalLM) -> None:
        if model.process_group is not None:
            raise ValueError(
                "a model loaded with device_mesh= cannot be saved, since each rank holds only a part; "
                "load it without one"
            )
        if self.options.keep_first:
            raise ValueError(
                f"keep_first={self.options.keep_first} cannot be saved, since no config has a key for it; "
                "save a model that was built without it, and pass it to load"
            )
        if model.cache_dtype is not None:
            raise ValueError(
                f"cache_dtype={model.cache_dtype} cannot be saved, since no config has a key for it; "
                "set model.cache_dtype to None, and pass it to load"
            )


def _write_files(
    folder: Path, documents: Mapping[str, Any], files: Iterator[tuple[str, dict[str, Tensor]]]
) -> None:
    for name, document in documents.items():
        _write_json(folder / name, document)
    weight_map, size = {}, 0
    for file, tensors in files:
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file))
        size += sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()  # or this shard's copies would live on while the next is made
    if len(set(weight_map.values())) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n", encoding="utf-8")
