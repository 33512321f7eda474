"""DeepSeek-V3.2: V3, whose queries attend only to the tokens that an indexer chooses for them.

The indexer keeps one small key for each token beside its latent. Its own many query heads score all of those
keys, without a softmax or values, which is far cheaper than attending. The attention then reads only the
best `index_topk` latents, so its cost stops growing there. Up to that length it is V3's.
"""

from typing import Any

import torch
from torch import Tensor, nn

from layers import backends
from layers._support.fast_path import replay_safe
from layers.attention.latent import LatentAttention, Projected
from layers.attention.sparse import Selector, SparseAttention, distant, stored_keys
from layers.backends.ops import HeadProductCall, Keys
from layers.cache.protocol import Cache, OpenStep, open_step
from layers.cache.spec import CacheSpec, KVSpec
from layers.linear import Linear, project
from layers.norm import LayerNorm
from layers.rotary.angles import Angles
from models.decoder import CausalLM, Decoder, DecoderLayer, Options
from models.families import deepseek_v3
from models.families.family import Family
from models.parallel import ShardPlan, split_latent_attention


@replay_safe
class TokenIndexer(nn.Module):
    def __init__(self, config: Any, options: Options) -> None:
        super().__init__()
        heads, self.head_size, backend = config.index_n_heads, config.index_head_dim, options.backend
        self.wq_b = Linear(config.q_lora_rank, heads * self.head_size, False, backend)
        self.wk = Linear(config.hidden_size, self.head_size, False, backend)
        self.k_norm = LayerNorm(self.head_size, 1e-6)
        self.weights_proj = Linear(config.hidden_size, heads, False, backend)
        self.selector = Selector(config.index_topk, backend)

    def forward(self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep) -> Tensor | None:
        """Return the positions that each token attends to, `[B, S, K]`, or None if a prefill takes all."""
        key, weights = project(hidden, self.wk, self.weights_proj)
        key = angles.rotate(self.k_norm(key)[:, :, None], neox=True)  # unlike the latents' rotary channels
        keys, places = stored_keys(key, key, step), step.places(hidden)
        if hidden.shape[1] > 1 and distant(keys, places).most() <= self.selector.budget:
            return None
        query = angles.rotate(self.wq_b(low_rank).unflatten(-1, (-1, self.head_size)), neox=True)
        return self.selector.choose(query, weights, keys, places)


@replay_safe
class SparseLatentAttention(LatentAttention):
    _takes_masks = False

    def __init__(self, config: Any, options: Options) -> None:
        settings = deepseek_v3.attention_settings(config, options)
        super().__init__(**settings)
        self.indexer = TokenIndexer(config, options)
        self.selected = SparseAttention(
            settings["num_heads"], 1, settings["scale"], dropout=settings["dropout"], backend=options.backend
        )

    def cache_spec(self) -> CacheSpec:
        keys = KVSpec(self.selected.backend, values_in_keys=True)
        return {"kv": keys, "indexer": keys}

    def forward(self, hidden: Tensor, angles: Angles, cache: Cache | None = None) -> Tensor:  # type: ignore[override]
        """Map `[B, S, hidden_size]` to the same shape."""
        with open_step(cache, hidden) as step:
            projected = self.project(hidden, angles)
            chosen = self.indexer(hidden, projected.low_rank, angles, step["indexer"])
            if chosen is None:
                return self.attend_to_all(projected, step)
            return self.o_proj(self._attend_to(chosen, projected, step).flatten(2))

    def _attend_to(self, chosen: Tensor, projected: Projected, step: OpenStep) -> Tensor:
        """Each query has keys of its own, so none is worth expanding, unless `kv_b_proj` must be called."""
        nope, rotated, _, latent, _ = projected
        keys, places = stored_keys(latent, latent[..., : self.rank], step["kv"]), step.places(latent)
        if not self.can_absorb():
            keys = Keys(*self.expand(keys.key.to(nope.dtype)), None, keys.paging)
            return self.selected.attend(torch.cat((nope, rotated), dim=-1), keys, places, chosen)
        (to_keys, to_values), backend = self.expansions(nope.shape[2]), self.selected.backend
        query = torch.cat((backends.run(HeadProductCall(nope, to_keys), backend), rotated), dim=-1)
        return backends.run(
            HeadProductCall(self.selected.attend(query, keys, places, chosen), to_values), backend
        )


def build(config: Any, options: Options) -> CausalLM:
    options.refuse_window("DeepSeek-V3.2's indexer chooses the keys of each query")
    layers = [
        DecoderLayer(
            config,
            options,
            SparseLatentAttention(config, options),
            deepseek_v3.mlp(config, options, mlp_type == "sparse"),
        )
        for mlp_type in config.mlp_layer_types
    ]
    return CausalLM(config, options, Decoder(config, options, layers, options.norm(config)))


def _split(plan: ShardPlan, block: SparseLatentAttention) -> None:
    split_latent_attention(plan, block)
    plan.split_heads(block.selected)


FAMILY = Family(
    ("deepseek_v32",),
    build,
    min_transformers="5.27",
    sizes=(*deepseek_v3.FAMILY.sizes, "index_n_heads", "index_head_dim", "index_topk"),
    prediction_layers=("deepseek_v32",),
    never_quantize=(".weights_proj",),
    splitters={SparseLatentAttention: _split},
)
