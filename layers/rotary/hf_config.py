"""This module reads a config's rotary settings as its model does, without importing transformers."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from layers._support import checks
from layers.rotary import hf_model_types
from layers.rotary.layout import Layout, interleaved_axes
from layers.rotary.scaling import COMMON_KEYS, RULES, Scaling, checked, rope_type_of


def head_size_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def rotary_arguments(config: Any, layer_type: str | None) -> dict[str, Any]:
    """Return a rotary module's constructor arguments, and warn once of keys that the model ignores."""
    block = _block_of(config, layer_type)
    if getattr(config, "is_heterogeneous", False) and layer_type in (
        getattr(config, "layer_types", None) or ()
    ):
        # By its first layer, since the layers of one type may differ in what does not matter here.
        config = config.per_layer_config[config.layer_types.index(layer_type)]
    head_size, length = head_size_of(config), getattr(config, "max_position_embeddings", 2048)

    scaling = _rule_as_read(config.model_type, block)
    pairs = Scaling(head_size, None, length, None, scaling).rotary_dim // 2
    sections = _sections_as_read(config, block, pairs)
    if ignored := _ignored(block, scaling, sections):
        warnings.warn(
            f"ignoring {', '.join(map(repr, ignored))} in the rope_parameters of this {config.model_type} "
            "config, as transformers does",
            stacklevel=3,
        )
    # Only a config class that declares the key has a model that reads it.
    declared = hasattr(type(config), "rope_interleave")
    adjacent = config.rope_interleave if declared else config.model_type in hf_model_types.ADJACENT_PAIRS
    return {
        "head_size": head_size,
        "max_position_embeddings": length,
        "is_neox_style": not adjacent,
        "scaling": scaling | sections,
    }


def model_layout(config: Any, sections: Sequence[int], layout: Layout) -> Layout:
    """Add to `layout` the model's quirks that no constructor argument expresses."""
    if config.model_type == "ernie4_5_vl_moe_text" and sections:
        if len(sections) != 3 or sections[0] != sections[1]:
            raise ValueError(f"mrope_section must be [n, n, m] for {config.model_type}, got {sections}")
        layout = layout._replace(axis_of_pair=(1, 2) * sections[0] + (0,) * sections[2])
    return layout._replace(
        trailing=config.model_type in hf_model_types.TRAILING_CHANNELS,
        backwards=config.model_type in hf_model_types.BACKWARDS,
    )


def _block_of(config: Any, layer_type: str | None) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        raise ValueError(
            f"expected a transformers text config with rope_parameters, got {type(config).__name__}"
        )
    by_layer_type = {name: block for name, block in parameters.items() if isinstance(block, Mapping)}
    if "rope_type" in parameters:  # a plain block may have a stray mapping among its ignored keys
        labels = (*(getattr(config, "layer_types", None) or ()), "main", "compress")
        by_layer_type = {name: block for name, block in by_layer_type.items() if name in labels}
    known = list(by_layer_type) or [None, *sorted(set(getattr(config, "layer_types", None) or ()))]
    if layer_type not in known:
        raise ValueError(f"layer_type must be one of {known} for this config, got {layer_type!r}")
    block = by_layer_type.get(layer_type, parameters)
    return {name: value for name, value in block.items() if value is not None}


def _rule_as_read(model: str, block: Mapping[str, Any]) -> dict[str, Any]:
    rope_type = rope_type_of(block)
    checks.one_of("rope_type", rope_type, RULES)
    own = hf_model_types.OWN_KEYS.get((model, rope_type)) or hf_model_types.OWN_KEYS.get((model, None), ())
    if model == "phimoe" and rope_type not in ("default", "longrope"):
        raise ValueError(
            f"{model} scales in a way of its own, which is known here for longrope, not {rope_type!r}"
        )
    read = (*COMMON_KEYS, *RULES[rope_type].required, *RULES[rope_type].optional, *own)
    scaling = {name: value for name, value in block.items() if name in read}
    if rope_type == "default" and model in hf_model_types.DEFAULT_PARTIAL_FACTORS:
        scaling.setdefault("partial_rotary_factor", hf_model_types.DEFAULT_PARTIAL_FACTORS[model])
    if (
        rope_type == "default"
        and model in hf_model_types.WHOLE_HEAD
        and scaling.get("partial_rotary_factor", 1) != 1
    ):
        del scaling["partial_rotary_factor"]
    if (
        model == "phimoe"
        and "short_factor" in scaling
        and _release() in hf_model_types.PHIMOE_KEEPS_SHORT_FACTORS
    ):
        scaling["long_factor"] = scaling["short_factor"]
    return scaling


def _release() -> str:
    """Return the release of the transformers that made the config, such as "5.27"."""
    return ".".join(getattr(sys.modules.get("transformers"), "__version__", "").split(".")[:2])


def _sections_as_read(config: Any, block: Mapping[str, Any], pairs: int) -> dict[str, Any]:
    model, given = config.model_type, block.get("mrope_section")
    if given is not None and model == "hunyuan_vl_text":
        raise ValueError(f"{model} rotates a pair's two channels by different axes, which is not supported")
    if model in hf_model_types.INTERLEAVED_SECTIONS:
        # These models take sections of any sum, so count the pairs that each axis really gets.
        sections = (
            hf_model_types.INTERLEAVED_SECTIONS[model] if given is None else checked("mrope_section", given)
        )
        axes = interleaved_axes(sections, pairs)
        return {
            "mrope_section": [axes.count(axis) for axis in range(len(sections))],
            "mrope_interleaved": True,
        }
    if model in hf_model_types.CONSECUTIVE_SECTIONS:
        default = hf_model_types.CONSECUTIVE_SECTIONS[model]
        if given is None and sum(default) != pairs:  # the model cannot run; plain positions still can
            return {}
        return {"mrope_section": default if given is None else given, "mrope_interleaved": False}
    # A newer model: its config class lists the keys that its own code reads.
    if given is not None and "mrope_section" in (
        getattr(config, "ignore_keys_at_rope_validation", None) or ()
    ):
        return {"mrope_section": given, "mrope_interleaved": block.get("mrope_interleaved", False)}
    return {}


def _ignored(block: Mapping[str, Any], scaling: Mapping[str, Any], sections: Mapping[str, Any]) -> list[str]:
    used = dict(scaling)
    if sections:
        order = sections["mrope_interleaved"]
        used |= {
            "mrope_section": block.get("mrope_section"),
            "mrope_interleaved": order,
            "interleaved": order,
        }
    return [name for name, value in block.items() if name not in used or used[name] != value]
