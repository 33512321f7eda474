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
from layers.attention.sparse import Selector, SparseAttention, distant, held, places_of
from layers.backends.ops import HeadProductCall, Keys
from layers.cache.step_metadata import LayerCache
from layers.cache.storage import Kind, Needs, Storage
from layers.linear import Linear, project
from layers.norm import LayerNorm
from layers.rotary.angles import Angles
from models.decoder import CausalLM, Decoder, DecoderLayer, Options
from models.families import deepseek_v3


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

    def forward(
        self, hidden: Tensor, low_rank: Tensor, angles: Angles, cache: LayerCache | None
    ) -> Tensor | None:
        """The positions that each token attends to, `[B, S, K]`. None for a prefill that takes them all."""
        key, weights = project(hidden, self.wk, self.weights_proj)
        key = angles.turn(self.k_norm(key)[:, :, None], neox=True)  # unlike the latents' rotary channels
        keys, places = held(key, key, cache), places_of(hidden, cache)
        if hidden.shape[1] > 1 and distant(keys, places).most() <= self.selector.budget:
            return None
        query = angles.turn(self.wq_b(low_rank).unflatten(-1, (-1, self.head_size)), neox=True)
        return self.selector.choose(query, weights, keys, places)


@replay_safe
class SparseLatentAttention(LatentAttention):
    def __init__(self, config: Any, options: Options) -> None:
        settings = deepseek_v3.attention_settings(config, options)
        super().__init__(**settings)
        self.indexer = TokenIndexer(config, options)
        self.selected = SparseAttention(
            settings["num_heads"], 1, settings["scale"], dropout=settings["dropout"], backend=options.backend
        )

    def needs(self, dtype: torch.dtype | None) -> Needs:
        """The latents, and the indexer's keys."""
        return (Storage(Kind(None, 0), dtype, True, self.selected.backend),) * 2

    def forward(
        self, hidden: Tensor, angles: Angles, cache: Any = None, key_mask: Tensor | None = None
    ) -> Tensor:
        """`hidden` is `[B, S, hidden_size]`."""
        if key_mask is not None or not (cache is None or isinstance(cache, tuple)):
            raise ValueError("sparse attention takes its cache from a decoder, and no key_mask")
        latents, index = cache or (None, None)
        projected = self.project(hidden, angles)
        chosen = self.indexer(hidden, projected.low_rank, angles, index)
        if chosen is None:
            return self.attend_to_all(projected, latents, None)
        return self.o_proj(self._attend_to(chosen, projected, latents).flatten(2))

    def _attend_to(self, chosen: Tensor, projected: Projected, cache: LayerCache | None) -> Tensor:
        """Each query has keys of its own, so none is worth expanding, unless `kv_b_proj` must be called."""
        plain, turned, _, latent, _ = projected
        keys, places = held(latent, latent[..., : self.rank], cache), places_of(latent, cache)
        if not self.can_absorb():
            keys = Keys(*self.expand(keys.key.to(plain.dtype)), None, keys.paging)
            return self.selected.attend(torch.cat((plain, turned), dim=-1), keys, places, chosen)
        (to_keys, to_values), backend = self.expansions(plain.shape[2]), self.selected.backend
        query = torch.cat((backends.run(HeadProductCall(plain, to_keys), backend), turned), dim=-1)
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
            deepseek_v3.mlp(config, options, kind == "sparse"),
        )
        for kind in config.mlp_layer_types
    ]
    return CausalLM(
        config, options, Decoder(config, options, layers, options.norm(config), takes_masks=False)
    )
