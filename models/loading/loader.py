"""`load` builds a decoder without memory, then reads, reconciles, checks and assigns its tensors."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from layers._support import checks
from layers.quantization.quantize import GROUPS
from models import parallel
from models.decoder import CausalLM
from models.families import FAMILIES
from models.loading import key_mapping, layouts, quantized, safetensors_io
from models.loading.assign import Weights
from models.loading.building import build_on_meta, checked_options, shapes_of
from models.loading.config import parse_config, read_config_values, read_generation_config, stop_tokens
from models.loading.lora import AdapterChoice, find_origin
from models.loading.memory import unmap_if_room
from models.loading.placement import available_device, check_dtypes, release_freed_memory, stack_experts
from models.loading.saving.writer import CheckpointWriter
from models.loading.source import Source


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    rotary: str = "ascend",
    rope_scaling: Mapping[str, Any] | None = None,
    window: int | None = None,
    keep_first: int = 0,
    revision: str | None = None,
    device_mesh: DeviceMesh | None = None,
    cache_dtype: torch.dtype | None = None,
    quantize: str | None = None,
    adapter: AdapterChoice = None,
) -> CausalLM:
    """Load a decoder in eval mode with frozen weights, from a Hub name or a folder of safetensors.

    A LoRA adapter there is merged into the base model that it names. A folder's weights are read into
    memory if they fit in half of what is free. Larger ones, and those in the Hub's cache, are memory-mapped.

    Args:
        dtype: Weights and activations get it. With None, weights stay as stored, and activations on a
            CPU are float32.
        device: Defaults to the CPU, or to the mesh's device. "meta" builds the model and reads no weights.
        backend: Every layer uses it. The default follows the device.
        rotary: "ascend" chooses `AscendRotaryEmbedding`, and "torchair" `TorchairRotaryEmbedding`.
        rope_scaling: Replaces the checkpoint's rule, and has the form of `rope_parameters`.
        window: Applies to every layer that has no shorter one.
        keep_first: Windowed layers keep this many first tokens, as if they stood just before the window.
        revision: Names a branch, tag or commit on the Hub.
        device_mesh: Heads, MLPs and experts are sharded over this one-dimensional mesh.
        cache_dtype: Cached keys and values get it. None takes the activations' dtype.
        quantize: "int8" or "int4" rounds the matrices to that many bits as they are read.
        adapter: Names a folder or Hub model with a LoRA adapter to merge. False leaves out the one in
            `name_or_folder`. A folder with both weights and an adapter needs one of the two.
    """
    checks.one_of("quantize", quantize, (None, *GROUPS))
    options = checked_options(rotary, backend, window, keep_first)
    target = available_device(parallel.device_of(device_mesh, device))
    if quantize and target.type == "meta":
        raise ValueError(f"quantize={quantize!r} needs weights to round, and the meta device reads none")
    check_dtypes(target, backend, dtype=dtype, cache_dtype=cache_dtype)

    origin = find_origin(Source(name_or_folder, revision), adapter)
    base = origin.base
    values, path = read_config_values(base)
    config = parse_config(values, path, rope_scaling)
    family, model = FAMILIES[config.model_type], build_on_meta(config, options)
    shapes = base_shapes = shapes_of(model)
    lora = None if origin.adapter is None else origin.adapter.weights_for(shapes, config)
    if lora is not None and lora.vocab_size != config.vocab_size:
        config.vocab_size = lora.vocab_size
        model = build_on_meta(config, options)
        shapes = shapes_of(model)
    updates = {} if lora is None else lora.updates(shapes)
    generation_config = read_generation_config(*origin.sources())
    model.stop_token_ids = stop_tokens(config, generation_config)
    model.writer = writer = CheckpointWriter(options, values, generation_config)
    model.cache_dtype = cache_dtype
    model.model.float32_on_cpu = dtype is None
    cuts = {} if device_mesh is None else parallel.shard(model, device_mesh, family.splitters)

    if target.type != "meta":
        reader = quantized.declared_reader(config, base)
        mapped = safetensors_io.read_tensors(base, getattr(config, "transformers_weights", None))
        stored = key_mapping.renamed(layouts.with_separate_experts(mapped, config), shapes, config)
        writer.skipped = key_mapping.of_other_parts(mapped, shapes, config)
        layouts.reshard_tables(stored, shapes)
        tensors = quantized.gathered(stored, base_shapes, reader, config, base)
        key_mapping.share_tied(tensors, config)
        if lora is not None:
            lora.replace_in(tensors)
        key_mapping.check({name: tensor.shape for name, tensor in tensors.items()}, shapes)
        Weights(tensors, updates, dtype, target, quantize, family).assign_to(model, cuts)
        stack_experts(model, target, backend)
        if base.may_be_overwritten():
            unmap_if_room(model, mapped.values(), 1 if device_mesh is None else device_mesh.size())
        release_freed_memory()
        for module in model.model.rotaries():
            module.to_empty(device=target)
    elif dtype is not None:
        model.to(dtype)
    return model.eval().requires_grad_(False)


def check_files(base: Source, config: Any) -> None:
    """Refuse a checkpoint whose weights are absent or in an unsupported format. None are downloaded."""
    quantized.declared_reader(config, base)
    if base.is_folder or base.lists_none_of(safetensors_io.weight_files(base)):
        safetensors_io.read_tensors(base, getattr(config, "transformers_weights", None))
