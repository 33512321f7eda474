"""Qwen2, Qwen3 and their mixture-of-experts forms, and Llama and Mistral, which share the structure.

The language models of Qwen2.5-VL and Qwen3-VL are these too: a text's tokens have one position on all axes.
"""

from typing import Any

from torch import Tensor, nn

from layers import GroupedQueryAttention
from layers._support.fast_path import replay_safe
from layers.blocks.configs import PLAIN, LayerConfig
from layers.cache.protocol import Cache
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families.family import Family


@replay_safe
class QwenLayer(nn.Module):
    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        super().__init__()
        window = LayerConfig(QwenLayer, config, index).window()
        self.input_layernorm = options.norm(config)
        self.self_attn = GroupedQueryAttention.from_config(config, index, **options.attention(rotary, window))
        self.post_attention_layernorm = options.norm(config)
        self.mlp = options.mlp(config, index)

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), positions=angles, cache=cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def build(config: Any, options: Options) -> CausalLM:
    rotary = options.rotary_emb(config)
    layers = [QwenLayer(config, options, index, rotary) for index in range(config.num_hidden_layers)]
    return CausalLM(config, options, Decoder(config, layers, options.norm(config), rotary_emb=rotary))


def _respell_config(values: dict[str, Any]) -> None:
    if values["model_type"] == "mistral" and "layer_types" in values:
        values["model_type"] = "ministral"  # as AutoConfig.from_pretrained reads it


FAMILY = Family(
    tuple(PLAIN),
    build,
    respell_config=_respell_config,
    transposed_experts=("qwen3_vl_moe_text",),
    stacked_experts=("qwen3_vl_moe_text",),
)
