"""DeepSeek-V3.2: V3, whose queries attend only to the tokens that an indexer chooses for them."""

from typing import Any

from torch import Tensor, nn

from layers import SparseLatentAttention
from layers._support.fast_path import replay_safe
from layers.cache.protocol import Cache
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase
from models.decoder import CausalLM, Decoder, Options
from models.families import deepseek_v3
from models.families.deepseek_chat import V32_TEMPLATE
from models.families.family import Family


@replay_safe
class V32Layer(nn.Module):
    def __init__(self, config: Any, options: Options, index: int, rotary: RotaryBase) -> None:
        super().__init__()
        self.input_layernorm = options.norm(config)
        self.self_attn = SparseLatentAttention.from_config(
            config, index, rotary=rotary, backend=options.backend
        )
        self.post_attention_layernorm = options.norm(config)
        self.mlp = options.mlp(config, index)

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache, token_ids: Tensor) -> Tensor:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), positions=angles, cache=cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


def build(config: Any, options: Options) -> CausalLM:
    options.refuse_window("DeepSeek-V3.2's indexer chooses the keys of each query")
    rotary = options.rotary_emb(config)
    layers = [V32Layer(config, options, index, rotary) for index in range(config.num_hidden_layers)]
    return CausalLM(config, options, Decoder(config, layers, options.norm(config), rotary_emb=rotary))


FAMILY = Family(
    ("deepseek_v32",),
    build,
    min_transformers="5.27",
    sizes=(*deepseek_v3.FAMILY.sizes, "index_n_heads", "index_head_dim", "index_topk"),
    prediction_layers=("deepseek_v32",),
    never_quantize=(".weights_proj",),
    chat_template=V32_TEMPLATE,
)
