"""This module puts our layers into one transformers model through its supported hooks.

Each module that changes records how to undo it, so that any part of a model can be patched or unpatched.
"""

from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from layers.hf.attention import attend
from layers.hf.batching import BatchingEntry
from layers.hf.cache import adopt_cache_layers
from layers.hf.classes import own_class, swap_class
from layers.hf.configs import (
    IMPLEMENTATION,
    config_of,
    copy_configs,
    own_implementation,
    restore_configs,
    set_implementation,
)
from layers.hf.fallback import Fallback, eager_function
from layers.hf.linear import Linear
from layers.hf.mask import describe_mask
from layers.hf.recurrent import patch_recurrent, unpatch_recurrent
from layers.hf.rotary import patch_rotaries, unpatch_rotary
from layers.hf.sparse import patch_sparse, unpatch_sparse
from layers.hf.stand_ins import Adapter
from layers.settings import flag

Model = TypeVar("Model", bound=nn.Module)

AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)


def patch(model: Model, *, linear: bool = False) -> Model:
    """Give this instance our attention, and return it.

    Our rotary table and in-place cache come too, wherever they give the model's own values. With `linear`,
    so does our CPU kernel for each plain `nn.Linear`. A model whose attention cannot be replaced is refused
    with a ValueError and left untouched.
    """
    flag("linear", linear)
    attentions = _attention_modules(model)
    config_types = {type(attention.config) for attention in attentions}
    text_parts: list[Any] = [module for module in model.modules() if type(config_of(module)) in config_types]

    warned: set[str] = set()
    for attention in attentions:
        if "ropewalk_fallback" not in vars(attention):
            attention.ropewalk_fallback = Fallback(
                type(attention), own_implementation(attention.config), warned
            )
    if "ropewalk_hook" not in vars(first := attentions[0]):
        first.ropewalk_hook = first.register_forward_pre_hook(adopt_cache_layers, with_kwargs=True)
    patch_recurrent(model, config_types)
    patch_rotaries(model, config_types)
    patch_sparse(model)
    copy_configs(model)
    for module in text_parts:
        set_implementation(module.config, IMPLEMENTATION)
    for module in model.modules():
        if hasattr(type(module), "init_continuous_batching"):
            vars(module).setdefault("init_continuous_batching", BatchingEntry(module))
        if linear and type(module) is nn.Linear:  # a subclass has reasons of its own
            swap_class(module, Linear)
    return model


def unpatch(model: Model) -> Model:
    """Restore the original and return it. A model that is not patched is left as it is."""
    for module in _modules_of(model):
        vars(module).pop("ropewalk_fallback", None)
        if hook := vars(module).pop("ropewalk_hook", None):
            hook.remove()
        if isinstance(vars(module).get("init_continuous_batching"), BatchingEntry):
            del module.init_continuous_batching
        if type(module) is Linear:
            swap_class(module, nn.Linear)
        unpatch_recurrent(module)
        unpatch_rotary(module)
        unpatch_sparse(module)
        if isinstance(module, Adapter):
            swap_class(module, own_class(module))
    restore_configs(model)
    return model


def _modules_of(model: nn.Module) -> list[Any]:
    if not isinstance(model, nn.Module):
        raise ValueError(f"expected a transformers model, got {type(model).__name__}")
    return list(model.modules())


def _attention_modules(model: nn.Module) -> list[Any]:
    """List the language model's attention modules, under any wrapper, but no vision or audio tower's."""
    modules = _modules_of(model)
    outermost = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if outermost is None:
        raise ValueError(f"expected a transformers model, got {type(model).__name__}")
    config = outermost.config
    found = [module for module in modules if config_of(module) and eager_function(module.__class__)]
    text = type(config.get_text_config())
    if any(type(config_of(module)) is text for module in modules if module is not outermost):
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
