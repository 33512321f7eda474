"""A patched model has its own copy of the config, where the attention setting lives."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

IMPLEMENTATION = "ropewalk"


def config_of(module: nn.Module) -> Any:
    config = vars(module).get("config")
    return config if isinstance(config, PreTrainedConfig) else None


def own_implementation(config: Any) -> str:
    name = config._attn_implementation or "eager"
    return "sdpa" if name == IMPLEMENTATION else name


def set_implementation(config: Any, name: str | None) -> None:
    config._attn_implementation = {"": name}  # in this form it leaves the sub-configs alone


def copy_configs(model: nn.Module) -> None:
    """Give the model its own configs, since another model may share the originals."""
    holders: list[Any] = [module for module in model.modules() if config_of(module)]
    copies: dict[int, Any] = {}  # one memo, so that a wrapper's text config is still its language model's
    contents: dict[int, Any] = {}  # of each copy as it was made
    for module in holders:
        if "ropewalk_config" in vars(module):
            copies[id(module.ropewalk_config)] = copies[id(module.config)] = module.config
    for module in holders:
        if copies.get(id(module.config)) is not module.config:
            module.ropewalk_config, module.config = module.config, copy.deepcopy(module.config, copies)
            module.ropewalk_contents = contents.get(id(module.config)) or _contents(module.config)
            contents[id(module.config)] = module.ropewalk_contents


def restore_configs(model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    copies = {
        id(module.config): (module.config, *map(vars(module).pop, ("ropewalk_config", "ropewalk_contents")))
        for module in modules
        if "ropewalk_config" in vars(module)
    }
    for config, original, _ in copies.values():
        if config._attn_implementation == IMPLEMENTATION:
            set_implementation(config, original._attn_implementation)
    # A change made meanwhile, such as a resized vocabulary, belongs to the weights and stays.
    if all(
        _contents(config) == contents and config._attn_implementation == original._attn_implementation
        for config, original, contents in copies.values()
    ):
        for module in modules:
            if id(config_of(module)) in copies:
                module.config = copies[id(module.config)][1]


def _contents(config: Any) -> tuple[Any, ...]:
    """Return the config's values, and the experts' implementation, which `to_dict` leaves out."""
    return config.to_dict(), config._experts_implementation
