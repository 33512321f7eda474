"""`from_config` builds a decoder to train, and takes its first weights from transformers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM, PreTrainedConfig

from layers._support import checks
from layers.blocks.router import Router
from models.decoder import CausalLM
from models.families import FAMILIES
from models.loading import key_mapping, layouts
from models.loading.assign import Weights
from models.loading.building import build_on_meta, checked_options, shapes_of
from models.loading.config import STORAGE_KEYS, parse_config, stop_tokens
from models.loading.placement import available_device, check_dtypes, release_freed_memory, stack_experts
from models.loading.saving.writer import CheckpointWriter


def from_config(
    config: PreTrainedConfig | Mapping[str, Any],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device | None = None,
    backend: str | None = None,
    rotary: str = "ascend",
    rope_scaling: Mapping[str, Any] | None = None,
    window: int | None = None,
    keep_first: int = 0,
    revision: None = None,
    device_mesh: None = None,
    cache_dtype: torch.dtype | None = None,
    quantize: None = None,
    adapter: bool | None = None,
) -> CausalLM:
    """Build a trainable decoder in training mode, with the random weights that transformers would give it.

    `config` is a transformers config or the values of a `config.json`, and is not changed. The weights are
    drawn on the CPU from PyTorch's global generator, in `dtype` or else in the config's. The options are
    those of `load`. `revision`, `device_mesh`, `quantize` and `adapter` are refused.
    """
    for name, value, reason in (
        ("revision", revision, "no checkpoint is read"),
        ("device_mesh", device_mesh, "a model that is split over ranks cannot train; use FSDP"),
        ("quantize", quantize, "quantized weights cannot train; save the model, and load it with quantize="),
        ("adapter", None if adapter is False else adapter, "an adapter fits only the weights of its base"),
    ):
        if value is not None:
            raise ValueError(f"from_config cannot take {name}={value!r}, since {reason}")
    options, target = checked_options(rotary, backend, window, keep_first), available_device(device)
    check_dtypes(target, backend, dtype=dtype, cache_dtype=cache_dtype)

    values = _values_of(config)
    own = parse_config(values, "the config", rope_scaling)
    for name in STORAGE_KEYS:
        vars(own).pop(name, None)
    checks.optional_dtype("the config's dtype", own.dtype)
    own.dtype = dtype or own.dtype or torch.get_default_dtype()
    model = build_on_meta(own, options)
    model.stop_token_ids, model.cache_dtype = stop_tokens(own, {}), cache_dtype
    model.model.float32_on_cpu = dtype is None
    model.writer = CheckpointWriter(options, values)

    if target.type == "meta":
        model.to(own.dtype)
    else:
        tensors: dict[str, Any] = _initial_tensors(own, shapes_of(model))
        family = FAMILIES[own.model_type]
        Weights(tensors, {}, dtype, target, None, family, tables_on_host=False).assign_to(model, {})
        tensors.clear()
        for router in model.modules():
            if isinstance(router, Router):  # transformers' zeros would send every token to expert 0 alone
                router.reset_table()
        stack_experts(model, target, backend)
        release_freed_memory()
        for module in model.model.rotaries():
            module.to_empty(device=target)
    return model.train().requires_grad_()


def _values_of(config: object) -> dict[str, Any]:
    if isinstance(config, PreTrainedConfig):
        return config.to_dict()
    if isinstance(config, Mapping):
        return copy.deepcopy(dict(config))
    raise ValueError(
        f"config must be a transformers config or a mapping, got {config!r}; "
        "AutoConfig.from_pretrained reads one from a Hub name or a folder"
    )


def _initial_tensors(config: Any, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Bring transformers' first weights under the model's names, each in memory of its own."""
    tensors = key_mapping.renamed(layouts.with_separate_experts(_draw(config), config), shapes, config)
    layouts.reshard_tables(tensors, shapes)
    key_mapping.share_tied(tensors, config)
    key_mapping.check({name: tensor.shape for name, tensor in tensors.items()}, shapes)
    for name, tensor in tensors.items():
        if tensor.nbytes < tensor.untyped_storage().nbytes():
            # Views of one stack share a version counter. The stack is freed when its last view is copied.
            tensors[name] = tensor.clone()
    return tensors


def _draw(config: Any) -> dict[str, Tensor]:
    """Return the state dict of a new transformers model."""
    checks.positive("initializer_range", config.initializer_range, or_zero=True)
    if getattr(config, "pad_token_id", None) is not None:  # its embedding starts as zeros
        checks.integer("pad_token_id", config.pad_token_id, -config.vocab_size, config.vocab_size - 1)
    config = copy.deepcopy(config)  # transformers writes its own choices into it
    vars(config).pop("auto_map", None)
    with torch.device("cpu"):
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM.from_config(config, attn_implementation="eager").state_dict()
        # This type has a head only beside a vision tower, which is not worth building.
        tensors = AutoModel.from_config(config, attn_implementation="eager").state_dict()
        if not config.tie_word_embeddings:
            head = torch.empty(config.vocab_size, config.hidden_size, dtype=config.dtype)
            tensors[key_mapping.HEAD] = head.normal_(std=config.initializer_range)
        return tensors
