"""These functions give the values of a saved model's `config.json` and `generation_config.json`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from models.decoder import CausalLM, Options
from models.loading.building import build_on_meta
from models.loading.config import STORAGE_KEYS, TEXT, parse_config, stop_tokens

_VISION_KEYS = re.compile(r"vision_\w+|(image|video)_token_id")


def text_values(model: CausalLM, options: Options, tied: bool) -> tuple[dict[str, Any], CausalLM]:
    """Return the decoder's config values, and the model on `meta` that `load` would build from them."""
    values = json.loads(model.config.to_json_string(use_diff=False))
    for name in (*STORAGE_KEYS, "auto_map", "_name_or_path"):  # the code that `auto_map` names is not saved
        values.pop(name, None)
    values["tie_word_embeddings"] = tied
    for name in ("rope_theta", "partial_rotary_factor"):
        if name in values["rope_parameters"]:  # `rope_scaling=` may have left the outer one behind
            values.pop(name, None)
    windows = model.model.windows
    if options.window is not None and "sliding_window" in values and len(set(windows)) == 1:
        values["sliding_window"] = windows[0]
        switches = {"use_sliding_window": True, "layer_types": ["sliding_attention"] * len(windows)}
        values |= {name: value for name, value in switches.items() if name in values}

    twin = build_on_meta(parse_config(values, "the model's config", None), Options(options.rotary))
    if twin.model.windows != windows:
        cause = "the model's windows" if options.window is None else f"window={options.window}"
        raise ValueError(
            f"{cause} cannot be saved: its layers have the windows {windows}, and a {values['model_type']} "
            f"config would give them {twin.model.windows}; save a model that was built without window=, "
            "and pass it to load"
        )
    return values, twin


def for_transformers(text: dict[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Name the class that gives logits, which for some text models exists only around a vision tower."""
    if text["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return {**text, "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text["model_type"]]]}
    whole = text["model_type"].removesuffix(TEXT)
    return {
        **{name: value for name, value in original.items() if _VISION_KEYS.fullmatch(name)},
        **{name: text[name] for name in ("dtype", "tie_word_embeddings", "transformers_version")},
        "architectures": [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[whole]],
        "model_type": whole,
        "text_config": {name: value for name, value in text.items() if not _VISION_KEYS.fullmatch(name)},
    }


def generation_values(model: CausalLM, original: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the origin's sampling defaults, and give transformers all of the model's stop tokens."""
    stops = list(stop_tokens(None, {"eos_token_id": list(model.stop_token_ids)}))
    if lacking := [token for token in stop_tokens(model.config, {}) if token not in stops]:
        raise ValueError(
            f"stop_token_ids={model.stop_token_ids} cannot be saved, since load would add the config's "
            f"eos_token_id {lacking[0]}; change model.config.eos_token_id too"
        )
    # transformers reads none of these from the config once this file exists.
    tokens = {name: getattr(model.config, name, None) for name in ("bos_token_id", "pad_token_id")}
    values = {**tokens, **original, "eos_token_id": stops or None}
    values.pop("_from_model_config", None)  # which would let transformers rebuild it from the config
    return {name: value for name, value in values.items() if value is not None}
