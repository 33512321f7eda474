"""Reads the rotary settings of a transformers config, without importing transformers."""

from collections.abc import Mapping
from typing import Any

# These rotate adjacent channels, with no key in the config to say so.
_INTERLEAVED_MODELS = (
    "deepseek_v2",
    "cohere",
    "cohere2",
    "ernie4_5",
    "ernie4_5_moe",
    "glm",
    "glm4",
    "helium",
    "llama4_text",
)


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotary_arguments(config: Any, layer_type: str | None) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        raise ValueError(
            f"expected a transformers text config with rope_parameters, got {type(config).__name__}"
        )
    by_layer_type = {name: block for name, block in parameters.items() if isinstance(block, Mapping)}
    known = list(by_layer_type) or [None, *sorted(set(getattr(config, "layer_types", None) or ()))]
    if layer_type not in known:
        raise ValueError(f"layer_type must be one of {known} for this config, got {layer_type!r}")
    if getattr(config, "is_heterogeneous", False) and layer_type is not None:
        config = config.per_layer_config[layer_type]
    return {
        "head_size": head_size_of(config),
        "max_position_embeddings": config.max_position_embeddings,
        "is_neox_style": not getattr(config, "rope_interleave", config.model_type in _INTERLEAVED_MODELS),
        "scaling": by_layer_type.get(layer_type, parameters),
    }
