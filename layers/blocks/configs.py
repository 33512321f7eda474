"""Reads what a transformers config says about one layer, without importing transformers."""

from collections.abc import Collection
from typing import Any, NamedTuple

from layers._support import checks
from layers.rotary.ascend import AscendRotaryEmbedding


class Variant(NamedTuple):
    """Lists what a model does in code. A string names the config key that decides instead."""

    qkv_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    qk_norm: bool = False
    output_gate: bool = False
    centered_norm: bool = False
    windows: str | None = None  # "layer_types" decides, or "all" layers have the config's sliding_window
    mlp_bias: bool | str = False
    experts: str | None = None  # "all" layers have them, or the key that says which
    gated_shared_expert: bool = False
    normalize_routing: bool | str = "norm_topk_prob"


_HYBRID = Variant(qk_norm=True, output_gate=True, centered_norm=True, gated_shared_expert=True)
_STEP = "decoder_sparse_step"
PLAIN = {
    "llama": Variant(mlp_bias="mlp_bias"),
    "mistral": Variant(qkv_bias=False, output_bias=False, windows="all"),
    "ministral": Variant(qkv_bias=False, output_bias=False, windows="layer_types"),
    "qwen2": Variant(qkv_bias=True, output_bias=False, windows="layer_types"),
    "qwen3": Variant(qk_norm=True, windows="layer_types"),
    "qwen2_moe": Variant(
        qkv_bias="qkv_bias", output_bias=False, windows="layer_types", experts=_STEP, gated_shared_expert=True
    ),
    "qwen3_moe": Variant(qk_norm=True, windows="all", experts=_STEP),
    "qwen2_5_vl_text": Variant(qkv_bias=True, output_bias=False, windows="layer_types"),
    "qwen3_vl_text": Variant(qk_norm=True),
    "qwen3_vl_moe_text": Variant(qk_norm=True, experts=_STEP, normalize_routing=True),
}
HYBRID = {
    "qwen3_next": _HYBRID._replace(experts=_STEP),
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID._replace(experts="all", normalize_routing=True),
}
QWEN4 = {
    "qwen4_text": _HYBRID,
    "qwen4_moe_text": _HYBRID._replace(experts="all"),
    "qwen4_exp_text": _HYBRID._replace(experts="all"),
}
DEEPSEEK = {
    # transformers' V2 never normalizes, nor does a published one.
    "deepseek_v2": Variant(mlp_bias="mlp_bias", experts="first_k_dense_replace", normalize_routing=False),
    "deepseek_v3": Variant(experts="first_k_dense_replace"),
    "deepseek_v32": Variant(experts="mlp_layer_types"),
    "deepseek_v4": Variant(mlp_bias="mlp_bias", experts="all", normalize_routing=True),
}
VARIANTS = PLAIN | HYBRID | QWEN4 | DEEPSEEK


class LayerConfig:
    """Holds a text config and the number of one of its layers, both checked for `block`."""

    def __init__(
        self, block: type, config: Any, layer_idx: int, model_types: Collection[str] = VARIANTS
    ) -> None:
        if not hasattr(config, "get_text_config"):
            raise ValueError(f"config must be a transformers config, got {type(config).__name__}")
        self.config = config = config.get_text_config()
        checks.one_of(f"the model_type for a {block.__name__}", config.model_type, model_types)
        checks.one_of("hidden_act", config.hidden_act, ("silu", "swish"))
        checks.one_of("is_causal", getattr(config, "is_causal", True), (True,))
        self.index = checks.integer("layer_idx", layer_idx, 0, config.num_hidden_layers - 1)
        self.variant = VARIANTS[config.model_type]

    def setting(self, name: str) -> bool:
        """Look up a field of the `Variant` that may name a config key."""
        setting = getattr(self.variant, name)
        return bool(getattr(self.config, setting) if isinstance(setting, str) else setting)

    def layer_type(self, *allowed: str) -> str:
        layer_type = self.config.layer_types[self.index]
        checks.one_of(f"the layer type of layer {self.index}", layer_type, allowed)
        return layer_type

    def window(self) -> int | None:
        if self.variant.windows != "layer_types":
            return None if self.variant.windows is None else self.config.sliding_window
        if self.layer_type("full_attention", "sliding_attention") == "full_attention":
            return None
        return checks.integer("sliding_window", self.config.sliding_window)

    def has_experts(self) -> bool:
        config, index, rule = self.config, self.index, self.variant.experts
        if rule == "first_k_dense_replace":
            return index >= config.first_k_dense_replace
        if rule == "mlp_layer_types":
            return config.mlp_layer_types[index] == "sparse"
        if rule == _STEP and config.num_experts > 0 and index not in config.mlp_only_layers:
            return (index + 1) % checks.integer(_STEP, config.decoder_sparse_step) == 0
        return rule == "all"

    def attention_options(self, given: dict[str, Any], layer_type: str | None = None) -> dict[str, Any]:
        """Complete the options that were `given` to an attention block's `from_config`."""
        options = {"dropout": self.config.attention_dropout or 0.0, **given}
        if options.get("rotary") is None:
            rotary = AscendRotaryEmbedding.from_config(
                self.config, layer_type=layer_type, backend=given.get("backend")
            )
            options["rotary"] = rotary if given.get("device") is None else rotary.to(given["device"])
        return options
