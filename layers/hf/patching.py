"""Puts the layers into one transformers model through its supported hooks, and takes them out again."""

import copy
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from layers.hf import rotary
from layers.hf.attention import attend
from layers.hf.cache import adopt_cache_layer
from layers.hf.mask import describe_mask

Model = TypeVar("Model", bound=nn.Module)

IMPLEMENTATION = "ropewalk"
AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)

# All that differs between the families: the form in which their layers take cos and sin.
FAMILIES: dict[str, rotary.Form] = {
    "llama": rotary.full_width,
    "mistral": rotary.full_width,
    "ministral": rotary.full_width,
    "qwen2": rotary.full_width,
    "qwen3": rotary.full_width,
    "qwen2_moe": rotary.full_width,
    "qwen3_moe": rotary.full_width,
    "gemma2": rotary.full_width,
    "gemma3_text": rotary.full_width,
    "gpt_oss": rotary.half_width,
    "phi3": rotary.full_width,
    "deepseek_v2": rotary.complex_numbers,
    "deepseek_v3": rotary.full_width,
}


@dataclass
class _Patch:
    config: Any
    implementation: str
    hooks: list[RemovableHandle]


def patch(model: Model) -> Model:
    """Gives this instance our rotary table, window attention and in-place cache, and returns it.

    A model that cannot be patched is refused with a ValueError and left untouched.
    """
    decoder = _decoder_of(model)
    if hasattr(decoder, "_ropewalk_patch"):
        _swap_config(model, decoder._ropewalk_patch.config, decoder.config)  # in case only its decoder was
        return model
    config = decoder.config
    _check_supported(decoder)
    adapter = rotary.RotaryAdapter(decoder.rotary_emb, config, FAMILIES[config.model_type])

    # The attention setting lives in the config, which another model may share.
    _swap_config(model, config, copy.deepcopy(config))
    decoder.set_attn_implementation(IMPLEMENTATION)
    decoder.rotary_emb = adapter.train(decoder.rotary_emb.training)
    hooks = [
        layer.self_attn.register_forward_pre_hook(adopt_cache_layer, with_kwargs=True)
        for layer in decoder.layers
    ]
    decoder._ropewalk_patch = _Patch(config, config._attn_implementation, hooks)
    return model


def unpatch(model: Model) -> Model:
    """Restores the original and returns it. A model that is not patched is left as it is."""
    bodies: list[Any] = [module for module in _modules_of(model) if "_ropewalk_patch" in vars(module)]
    for decoder in bodies:
        record = vars(decoder).pop("_ropewalk_patch")
        for hook in record.hooks:
            hook.remove()
        decoder.rotary_emb = decoder.rotary_emb.original
        decoder.config._attn_implementation = record.implementation
        # A change made meanwhile, such as a resized vocabulary, belongs to the weights and stays.
        if decoder.config.to_dict() == record.config.to_dict():
            _swap_config(model, decoder.config, record.config)
    return model


def _modules_of(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a transformers model, got {type(model).__name__}")
    return list(model.modules())


def _decoder_of(model: nn.Module) -> Any:
    """The stack of layers, under any head or wrapper."""
    outermost = next((module for module in _modules_of(model) if isinstance(module, PreTrainedModel)), None)
    if outermost is None:
        raise ValueError(f"expected a transformers model, got {type(model).__name__}")
    if outermost.config.model_type not in FAMILIES:
        raise ValueError(
            f"cannot patch a {outermost.config.model_type!r} model; the families are {', '.join(FAMILIES)}"
        )
    return outermost.base_model


def _check_supported(decoder: Any) -> None:
    config = decoder.config
    parts = [
        decoder,
        getattr(decoder, "rotary_emb", None),
        *(layer.self_attn for layer in getattr(decoder, "layers", ())),
    ]
    for part in parts:
        if not type(part).__module__.startswith("transformers.models."):
            raise ValueError(
                f"cannot patch a model with a {type(part).__name__}, which is not transformers' own code"
            )
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise ValueError("cannot patch a model with bidirectional attention")
    if config.output_attentions:
        raise ValueError("cannot patch a model with output_attentions: the weights are never formed")


def _swap_config(model: nn.Module, old: Any, new: Any) -> None:
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = new
