"""Puts the layers into one transformers model through its supported hooks, and takes them out again.

Each module that changes holds its own way back, so that any part of a model can be patched or unpatched.
"""

import copy
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from layers import checks
from layers.hf import rotary
from layers.hf.attention import attend
from layers.hf.cache import adopt_cache_layers
from layers.hf.fallback import Fallback, eager_function
from layers.hf.linear import Linear, swap_class
from layers.hf.mask import describe_mask

Model = TypeVar("Model", bound=nn.Module)

IMPLEMENTATION = "ropewalk"
AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


def patch(model: Model, *, linear: bool = False) -> Model:
    """Gives this instance our attention, and returns it.

    Our rotary table and in-place cache come too, wherever they give the model's own values. With `linear`,
    so does our CPU kernel for each plain `nn.Linear`. A model whose attention cannot be replaced is refused
    with a ValueError and left untouched.
    """
    checks.one_of("linear", linear, (True, False))
    attentions = _attention_modules(model)
    kinds = {type(attention.config) for attention in attentions}
    text_parts: list[Any] = [module for module in model.modules() if type(_config_of(module)) in kinds]
    tables = rotary.replacements(model, kinds)

    warned: set[str] = set()
    for attention in attentions:
        if "ropewalk_fallback" not in vars(attention):
            before = attention.config._attn_implementation or "eager"
            before = "sdpa" if before == IMPLEMENTATION else before
            attention.ropewalk_fallback = Fallback(type(attention), before, warned)
    if "ropewalk_hook" not in vars(first := attentions[0]):
        first.ropewalk_hook = first.register_forward_pre_hook(adopt_cache_layers, with_kwargs=True)
    for parent, name, table in tables:
        setattr(parent, name, table)
    _copy_configs(model)
    for module in text_parts:
        _set_implementation(module.config, IMPLEMENTATION)
    if linear:
        swap_class(model, nn.Linear, Linear)
    return model


def unpatch(model: Model) -> Model:
    """Restores the original and returns it. A model that is not patched is left as it is."""
    pairs = {}
    for module in _modules_of(model):
        vars(module).pop("ropewalk_fallback", None)
        if hook := vars(module).pop("ropewalk_hook", None):
            hook.remove()
        for name, child in list(module.named_children()):
            if type(child) is rotary.RotaryAdapter:  # a RotaryEmbedding is the user's own choice
                setattr(module, name, child.original)
        if "ropewalk_config" in vars(module):
            pairs[id(module.config)] = module.config, vars(module).pop("ropewalk_config")
    swap_class(model, Linear, nn.Linear)
    for config, original in pairs.values():
        if config._attn_implementation == IMPLEMENTATION:
            _set_implementation(config, original._attn_implementation)
    # A change made meanwhile, such as a resized vocabulary, belongs to the weights and stays.
    if all(config.to_dict() == original.to_dict() for config, original in pairs.values()):
        for module in model.modules():
            if id(_config_of(module)) in pairs:
                module.config = pairs[id(module.config)][1]
    return model


def _modules_of(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a transformers model, got {type(model).__name__}")
    return list(model.modules())


def _config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None


def _attention_modules(model: nn.Module) -> list[Any]:
    """The language model's, under any head or wrapper. Vision and audio towers keep their attention."""
    modules = _modules_of(model)
    outermost = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if outermost is None:
        raise ValueError(f"expected a transformers model, got {type(model).__name__}")
    config = outermost.config
    found = [module for module in modules if _config_of(module) and eager_function(module.__class__)]
    text = type(config.get_text_config())
    if any(type(_config_of(module)) is text for module in modules if module is not outermost):
        found = [module for module in found if type(module.config) is text]
    if not found:
        raise ValueError(
            f"cannot patch a {config.model_type!r} model: none of its language model's layers takes its "
            "attention from transformers' AttentionInterface"
        )
    if any(module.config.output_attentions for module in found):
        raise ValueError(
            "cannot patch a model with output_attentions in its config; pass it to a call instead"
        )
    return found


def _copy_configs(model: nn.Module) -> None:
    """The attention setting lives in the config, which another model may share."""
    holders: list[Any] = [module for module in model.modules() if _config_of(module)]
    copies: dict[int, Any] = {}  # one memo, so that a wrapper's text config is still its language model's
    for module in holders:
        if "ropewalk_config" in vars(module):
            copies[id(module.ropewalk_config)] = copies[id(module.config)] = module.config
    for module in holders:
        if copies.get(id(module.config)) is not module.config:
            module.ropewalk_config, module.config = module.config, copy.deepcopy(module.config, copies)


def _set_implementation(config: Any, name: str | None) -> None:
    config._attn_implementation = {"": name}  # in this form it leaves the sub-configs alone
