"""Reads a checkpoint's config, and refuses what no decoder here would honour."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from layers import checks
from layers.rotary.config import head_size_of
from layers.rotary.scaling import Scaling

MOST_LAYERS = 1024
MOST_EXPERTS = 2**17  # over all layers
_SIZES = (
    "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank",
    "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
)  # fmt: skip


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def read_config(folder: Path, model_types: Collection[str], rope_scaling: Mapping[str, Any] | None) -> Any:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"there is no config.json in {folder}")
    values = read_json(path)
    if values.get("model_type") == "mistral" and "layer_types" in values:
        values["model_type"] = "ministral"  # as AutoConfig.from_pretrained reads it
    checks.one_of(f"the model_type in {path}", values.get("model_type"), model_types)
    # Before transformers sees them, since it makes a list with an entry per layer.
    layers = checks.integer("num_hidden_layers", values.get("num_hidden_layers", 1), most=MOST_LAYERS)
    for name in ("num_experts", "num_local_experts", "n_routed_experts"):
        checks.integer(name, values.get(name) or 0, 0, MOST_EXPERTS // layers)
    for name in _SIZES:
        if values.get(name) is not None:
            checks.integer(name, values[name], most=2**24)
    try:
        config = AutoConfig.for_model(**values)
    except Exception as error:  # its validators raise several types, some of them its own
        raise ValueError(
            f"{path} is not a valid {values['model_type']} config: {' '.join(str(error).split())}"
        ) from error

    checks.positive("rms_norm_eps", config.rms_norm_eps, or_zero=True)
    checks.one_of("hidden_act", config.hidden_act, ("silu", "swish"))
    checks.one_of("is_causal", getattr(config, "is_causal", True), (True,))
    if rope_scaling is not None:
        config.rope_parameters = _with_scaling(config, rope_scaling)
        config.standardize_rope_params()
    if config.rope_parameters["rope_type"] != "proportional":
        checks.one_of("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor", 1), (1,))
    return config


def _with_scaling(config: Any, scaling: Mapping[str, Any]) -> dict[str, Any]:
    """`scaling` replaces the checkpoint's rule, and keeps its base unless it names another."""
    if not isinstance(scaling, Mapping):
        raise ValueError(
            f"rope_scaling must be a mapping such as {{'rope_type': 'yarn', 'factor': 4.0}}, got {scaling!r}"
        )
    given = {name: value for name, value in scaling.items() if value is not None}
    parameters = {"rope_theta": config.rope_parameters["rope_theta"], **given}
    rule = Scaling(head_size_of(config), None, config.max_position_embeddings, None, parameters)
    return {"factor": rule.factor, **parameters} if rule.kind == "yarn" else parameters


def read_stop_tokens(folder: Path, config: Any) -> tuple[int, ...]:
    """All end tokens that the config and the generation config name."""
    path = folder / "generation_config.json"
    found: list[int] = []
    for ids in (config.eos_token_id, read_json(path).get("eos_token_id") if path.is_file() else None):
        found += [] if ids is None else ids if isinstance(ids, list) else [ids]
    return tuple(dict.fromkeys(checks.integer("eos_token_id", token, 0) for token in found))
