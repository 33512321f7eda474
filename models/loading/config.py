"""Reads a checkpoint's config, and refuses what no decoder here would honour."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from layers._support import checks
from layers.rotary.hf_config import head_size_of
from layers.rotary.scaling import Scaling
from models.families import FAMILIES
from models.loading.source import Source

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
GPTQ_CONFIG = "quantize_config.json"
# These keys describe a checkpoint's files rather than its model.
STORAGE_KEYS = ("quantization_config", "compression_config", "quantization", "transformers_weights")
MOST_LAYERS = 1024
MOST_EXPERTS = 2**17  # over all layers
_SIZES = (
    "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "moe_intermediate_size",
)  # fmt: skip
TEXT = "_text"  # ends the model_type of a multimodal model's language model
# Keys of a rule that only other families read.
_FOREIGN_KEYS = ("alpha", "rope_dim", "short_mscale", "long_mscale", "llama_4_scaling_beta")
_SECTION_KEYS = ("mrope_section", "mrope_interleaved")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A setting that is pasted into a file often meets its own key there, most often with a null."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.get(key) is None:
            values[key] = value
        elif value is not None and value != values[key]:
            raise ValueError(f"it sets {key} twice, to {values[key]!r} and to {value!r}")
    return values


def read_config_values(source: Source) -> tuple[dict[str, Any], str]:
    """Return the values of `config.json`, and its path."""
    path = source.fetch([CONFIG]) / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"there is no {CONFIG} in {source.name}{source.instead()}")
    return read_json(path), str(path)


def parse_config(values: dict[str, Any], origin: str, rope_scaling: Mapping[str, Any] | None) -> Any:
    """Check `values`, and build the decoder's config from a copy. Errors name them as `origin`."""
    values = copy.deepcopy(values)
    wholes = [name.removesuffix(TEXT) for name in FAMILIES if name.endswith(TEXT)]
    checks.one_of(f"the model_type in {origin}", values.get("model_type"), [*FAMILIES, *wholes])
    if values["model_type"] in wholes:
        values = _language_model(origin, values)
    family = FAMILIES[values["model_type"]]
    family.respell_config(values)
    _check_transformers_has(values["model_type"])
    _settle_rope(origin, values)
    # Before transformers sees them, since it makes a list with an entry per layer.
    layers = checks.integer("num_hidden_layers", values.get("num_hidden_layers", 1), most=MOST_LAYERS)
    for name in ("num_experts", "num_local_experts", "n_routed_experts"):
        checks.integer(name, values.get(name) or 0, 0, MOST_EXPERTS // layers)
    for name in (*_SIZES, *family.sizes):
        if values.get(name) is not None:
            checks.integer(name, values[name], most=2**24)
    try:
        config = AutoConfig.for_model(**values)
    except Exception as error:  # its validators raise several types, some of them its own
        raise ValueError(
            f"{origin} is not a valid {values['model_type']} config: {' '.join(str(error).split())}"
        ) from error

    checks.positive("rms_norm_eps", config.rms_norm_eps, or_zero=True)
    config.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    if rope_scaling is not None:
        family.rescale_rotary(config, lambda own: _with_scaling(config, own, rope_scaling))
    rope = config.rope_parameters
    if not family.partial_rotary and rope["rope_type"] != "proportional":
        checks.one_of("partial_rotary_factor", rope.get("partial_rotary_factor", 1), (1,))
    return config


def _language_model(origin: str, whole: dict[str, Any]) -> dict[str, Any]:
    """Return the text config's values, completed from the multimodal config."""
    text = whole.get("text_config")
    if text is None:  # some are published with one flat config
        text = {name: value for name, value in whole.items() if name not in ("text_config", "vision_config")}
    if not isinstance(text, dict):
        raise ValueError(f"text_config in {origin} must be a JSON object, got {text!r}")
    names = "eos_token_id", "quantization_config", "rope_scaling", "transformers_weights"
    given = {name: whole[name] for name in names if text.get(name) is None and whole.get(name) is not None}
    tied = bool(whole.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    return {**text, **given, "tie_word_embeddings": tied, "model_type": whole["model_type"] + TEXT}


def _check_transformers_has(model_type: str) -> None:
    if model_type not in CONFIG_MAPPING:
        needed = FAMILIES[model_type].min_transformers
        raise ValueError(
            f"{model_type} models need transformers {needed} or later, "
            f"but {transformers.__version__} is installed"
        )


def _settle_rope(origin: str, values: dict[str, Any]) -> None:
    """Join the old spelling, which model cards tell people to paste, with the new one that files have.

    transformers would let `rope_scaling` replace all of `rope_parameters`, the model's base included.
    """
    blocks = {name: values[name] for name in ("rope_parameters", "rope_scaling") if values.get(name)}
    for name, block in blocks.items():
        if not isinstance(block, dict):
            raise ValueError(f"{name} in {origin} must be a JSON object, got {block!r}")
        if block.get("rope_type") == "default" and block.get("type") not in (None, "default", "mrope"):
            raise ValueError(
                f"{name} in {origin} has both the rope_type 'default' "
                f"and the type {block['type']!r}; keep one"
            )
    places = {"at the top level": values, **{f"in {name}": block for name, block in blocks.items()}}
    for key in ("rope_theta", "partial_rotary_factor"):
        stated = {place: block[key] for place, block in places.items() if block.get(key) is not None}
        for value in stated.values():
            if value != next(iter(stated.values())):
                found = " and ".join(f"{value!r} {place}" for place, value in stated.items())
                raise ValueError(f"{origin} gives {key} as {found}; keep one")
            if "rope_scaling" in blocks:
                blocks["rope_scaling"][key] = value


def _with_scaling(config: Any, own: Mapping[str, Any], scaling: Mapping[str, Any]) -> dict[str, Any]:
    """`scaling` replaces the rule of `own`, and keeps its base and layout unless it names others."""
    if not isinstance(scaling, Mapping):
        raise ValueError(
            f"rope_scaling must be a mapping such as {{'rope_type': 'yarn', 'factor': 4.0}}, got {scaling!r}"
        )
    given = {name: value for name, value in scaling.items() if value is not None}
    layout: tuple[str, ...] = _SECTION_KEYS if config.model_type.endswith(TEXT) else ()
    for name in (*_FOREIGN_KEYS, *_SECTION_KEYS):
        if name in given and name not in layout:
            raise ValueError(f"rope_scaling has {name!r}, which {config.model_type} models do not read")
    if FAMILIES[config.model_type].partial_rotary:
        layout += ("partial_rotary_factor",)
    parameters = {**{name: own[name] for name in ("rope_theta", *layout) if name in own}, **given}
    plain = {name: value for name, value in parameters.items() if name not in _SECTION_KEYS}
    rule = Scaling(head_size_of(config), None, config.max_position_embeddings, None, plain)
    parameters["rope_type"] = rule.rope_type
    if rule.rope_type != "yarn":
        return parameters
    return {"factor": rule.factor, "original_max_position_embeddings": rule.original_length, **parameters}


def read_generation_config(*sources: Source) -> dict[str, Any]:
    """Return the settings of the first source that has some."""
    for source in dict.fromkeys(sources):
        path = source.fetch([GENERATION_CONFIG]) / GENERATION_CONFIG
        if path.is_file():
            return read_json(path)
    return {}


def stop_tokens(config: Any, generation_config: Mapping[str, Any]) -> tuple[int, ...]:
    """Return all end tokens that either config names."""
    found: list[int] = []
    for ids in (getattr(config, "eos_token_id", None), generation_config.get("eos_token_id")):
        found += [] if ids is None else ids if isinstance(ids, list) else [ids]
    return tuple(dict.fromkeys(checks.integer("eos_token_id", token, 0) for token in found))
