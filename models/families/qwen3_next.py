"""Qwen3-Next and Qwen3.5.

Three layers in four do not attend. They follow the gated delta rule, whose memory is one matrix a head, so
only every fourth layer's cache grows with the text. That layer rotates a quarter of each head, and scales its
output by a gate that comes out of the query projection. The norms store their weights as the difference
from 1. Qwen3.5 is the same network, with the delta rule's input projections laid out another way.
"""

from typing import Any

from torch import Tensor, nn

from layers import GatedDeltaNet, GroupedQueryAttention
from layers._support.fast_path import replay_safe
from layers.blocks.configs import HYBRID
from layers.cache.protocol import Cache
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families.family import Family


@replay_safe
class HybridLayer(nn.Module):
    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        super().__init__()
        self.input_layernorm = options.norm(config)
        self.attends = config.layer_types[index] != "linear_attention"
        if self.attends:
            self.self_attn = GroupedQueryAttention.from_config(config, index, **options.attention(rotary))
        else:
            self.linear_attn = GatedDeltaNet.from_config(config, index, backend=options.backend)
        self.post_attention_layernorm = options.norm(config)
        self.mlp = options.mlp(config, index)

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        mixer = self.self_attn if self.attends else self.linear_attn
        hidden = hidden + mixer(self.input_layernorm(hidden), positions=angles, cache=cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def build(config: Any, options: Options) -> CausalLM:
    rotary = options.rotary_emb(config)
    layers = [HybridLayer(config, options, index, rotary) for index in range(config.num_hidden_layers)]
    return CausalLM(config, options, Decoder(config, layers, options.norm(config), rotary_emb=rotary))


def _respell_config(values: dict[str, Any]) -> None:
    """Early releases of transformers 5 save their default share at the top level, beside the one they use."""
    rope = values.get("rope_parameters")
    if (
        isinstance(rope, dict)
        and "partial_rotary_factor" in rope
        and values.get("partial_rotary_factor") == 0.25
    ):
        del values["partial_rotary_factor"]


FAMILY = Family(
    tuple(HYBRID),
    build,
    sizes=(
        "linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim",
        "full_attention_interval",
    ),
    respell_config=_respell_config,
    partial_rotary=True,
    stacked_experts=("qwen3_5_moe_text",),  # in early releases of transformers 5
    keep_dtype=(".A_log", ".dt_bias"),  # rounding would change how long a memory lasts
    never_quantize=(".in_proj_a", ".in_proj_b", ".in_proj_ba"),
)  # fmt: skip
