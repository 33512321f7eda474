"""DeepSeek V2, V3 and R1: latent attention, dense first layers, then routed and shared experts.

Kimi-K2 and the language model of Kimi-K2.5 are V3 under other names.
"""

from typing import Any

from torch import Tensor, nn

from layers import LatentAttention
from layers._support.fast_path import replay_safe
from layers.cache.protocol import Cache
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families.family import Family

_ALIASES = ("kimi_k2", "kimi_k25_text")


@replay_safe
class V3Layer(nn.Module):
    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        super().__init__()
        self.input_layernorm = options.norm(config)
        self.self_attn = LatentAttention.from_config(config, index, **options.attention(rotary))
        self.post_attention_layernorm = options.norm(config)
        self.mlp = options.mlp(config, index)

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), positions=angles, cache=cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def build(config: Any, options: Options) -> CausalLM:
    rotary = options.rotary_emb(config)
    layers = [V3Layer(config, options, index, rotary) for index in range(config.num_hidden_layers)]
    return CausalLM(config, options, Decoder(config, layers, options.norm(config), rotary_emb=rotary))


def _respell_config(values: dict[str, Any]) -> None:
    if values["model_type"] in _ALIASES:
        values["model_type"] = "deepseek_v3"


FAMILY = Family(
    ("deepseek_v2", "deepseek_v3", *_ALIASES),
    build,
    sizes=("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"),
    respell_config=_respell_config,
    renames=((r"^blocks\.", "layers."),),  # transformers saves Kimi-K2.5's layers under this name
    prediction_layers=("deepseek_v3",),
)
