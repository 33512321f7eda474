"""Reads the rotary settings of a transformers config, without importing transformers."""

from collections.abc import Mapping
from typing import Any

# These rotate adjacent channels, with no key in the config to say so.
_INTERLEAVED_MODELS = (
    "axk2", "bailing_hybrid", "blt_global_transformer", "blt_local_decoder", "blt_local_encoder",
    "blt_patcher", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "deepseek_v32", "dots3_note_text",
    "ergo", "ernie4_5", "ernie4_5_moe", "ernie4_5_vl_moe_text", "glm", "glm4", "glm4v_text", "glm_moe_dsa",
    "glm_ocr_text", "helium", "hy_v4", "llama4_text", "longcat_flash", "mistral_large4_text", "moonshine",
    "moonshine_streaming", "openai_privacy_filter", "pe_audio_encoder", "pe_audio_video_encoder",
    "pe_video_encoder",
)  # fmt: skip
_OTHER_ROTATIONS = {
    "nanochat": "turns its pairs backwards",
    "deepseek_v4": "turns the last channels of a head",
}


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotary_arguments(config: Any, layer_type: str | None) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        raise ValueError(
            f"expected a transformers text config with rope_parameters, got {type(config).__name__}"
        )
    if config.model_type in _OTHER_ROTATIONS:
        raise ValueError(
            f"{config.model_type} {_OTHER_ROTATIONS[config.model_type]}, which this module does not"
        )
    by_layer_type = {name: block for name, block in parameters.items() if isinstance(block, Mapping)}
    known = list(by_layer_type) or [None, *sorted(set(getattr(config, "layer_types", None) or ()))]
    if layer_type not in known:
        raise ValueError(f"layer_type must be one of {known} for this config, got {layer_type!r}")
    if getattr(config, "is_heterogeneous", False) and layer_type is not None:
        config = config.per_layer_config[layer_type]
    # Only a config class that declares the key has a model that reads it.
    declared = hasattr(type(config), "rope_interleave")
    return {
        "head_size": head_size_of(config),
        "max_position_embeddings": getattr(config, "max_position_embeddings", 2048),
        "is_neox_style": not (
            config.rope_interleave if declared else config.model_type in _INTERLEAVED_MODELS
        ),
        "scaling": by_layer_type.get(layer_type, parameters),
    }
