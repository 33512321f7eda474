"""DeepSeek-V3.2's sparse attention: latent attention over the tokens that an indexer chooses."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from layers import backends
from layers._support import checks
from layers._support.fast_path import replay_safe
from layers.attention.sparse import Selector, SparseAttention, distant, stored_keys
from layers.backends.ops import HeadProductCall, IndexerCall, Keys, Places, SparseAttentionCall
from layers.blocks.base import Device, building
from layers.blocks.configs import LayerConfig
from layers.blocks.indexed import IndexedMixer, tied_to
from layers.blocks.latent import LatentAttention, Projected, latent_arguments
from layers.blocks.norm import LayerNorm
from layers.cache.protocol import OpenStep
from layers.cache.spec import CacheSpec, KVSpec
from layers.linear import Linear, project
from layers.rotary.angles import Angles
from layers.rotary.base import RotaryBase


@replay_safe
class TokenIndexer(nn.Module):
    """Scores every earlier token for each query, with one small key a token and no softmax or values."""

    def __init__(
        self, hidden_size: int, query_size: int, heads: int, head_size: int, top_k: int, backend: str | None
    ) -> None:
        super().__init__()
        self.wq_b = Linear(query_size, heads * head_size, False, backend)
        self.wk = Linear(hidden_size, head_size, False, backend)
        self.k_norm = LayerNorm(head_size, 1e-6)
        self.weights_proj = Linear(hidden_size, heads, False, backend)
        self.selector = Selector(top_k, backend)

    def forward(self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep) -> Tensor | None:
        """Return the positions that each token attends to, `[B, S, K]`, or None if a prefill takes all."""
        keys, weights = self._keys(hidden, angles, step)
        places = step.places(hidden)
        if hidden.shape[1] > 1 and distant(keys, places).most() <= self.selector.budget:
            return None
        return self.selector.choose(self._call(low_rank, weights, keys, places, angles))

    def call(self, hidden: Tensor, low_rank: Tensor, angles: Angles, step: OpenStep) -> IndexerCall:
        keys, weights = self._keys(hidden, angles, step)
        return self._call(low_rank, weights, keys, step.places(hidden), angles)

    def _keys(self, hidden: Tensor, angles: Angles, step: OpenStep) -> tuple[Keys, Tensor]:
        key, weights = project(hidden, self.wk, self.weights_proj)
        key = angles.rotate(self.k_norm(key)[:, :, None], neox=True)  # unlike the latents' rotary channels
        return stored_keys(key, key, step), weights

    def _call(
        self, low_rank: Tensor, weights: Tensor, keys: Keys, places: Places, angles: Angles
    ) -> IndexerCall:
        query = self.wq_b(low_rank).unflatten(-1, (-1, keys.key.shape[3]))
        return self.selector.call(angles.rotate(query, neox=True), weights, keys, places)


@replay_safe
class SparseLatentAttention(LatentAttention, IndexedMixer):
    """Is a `LatentAttention` in which each query attends only to its `top_k` best tokens.

    The indexer's own query heads score all tokens, which is far cheaper than attending. The attention then
    reads only the chosen latents, so its cost stops growing at `top_k` tokens.

    Args:
        index_heads: The indexer's query heads.
        index_head_size: Their size. It defaults to `hidden_size // num_heads`, or to the rotary size if more.
        options: Those of `LatentAttention`, except for `window` and `keep_first`.
    """

    _fixed = (*LatentAttention._fixed, "top_k")

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        kv_lora_rank: int,
        top_k: int,
        rotary: RotaryBase | None = None,
        index_heads: int = 8,
        index_head_size: int | None = None,
        backend: str | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            hidden_size, num_heads, kv_lora_rank=kv_lora_rank, rotary=rotary, backend=backend, device=device,
            dtype=dtype, **options,
        )  # fmt: skip
        least, size = self.rotary.rotary_dim, index_head_size
        size = checks.integer(
            "index_head_size", max(hidden_size // num_heads, least) if size is None else size, least
        )
        sizes = checks.integer("index_heads", index_heads), size, checks.integer("top_k", top_k)
        with building(self, device, dtype):
            self.indexer = TokenIndexer(
                hidden_size, options.get("q_lora_rank") or hidden_size, *sizes, backend
            )
        scale, dropout = self.attention.scale, self.attention.dropout
        self.selected = SparseAttention(num_heads, 1, scale, dropout=dropout, backend=backend)
        self._check_settings()

    @classmethod
    def from_config(cls, config: Any, layer_idx: int, **options: Any) -> Self:
        """Build a layer's attention. `options` go to the constructor."""
        layer = LayerConfig(cls, config, layer_idx, ("deepseek_v32",))
        config = layer.config
        own = {
            "top_k": config.index_topk,
            "index_heads": config.index_n_heads,
            "index_head_size": config.index_head_dim,
        }
        return cls(**latent_arguments(config) | own | layer.attention_options(options))

    @property
    def top_k(self) -> int:
        return self.indexer.selector.budget

    def cache_spec(self) -> CacheSpec:
        keys = KVSpec(self.selected.backend, values_in_keys=True)
        return {"kv": keys, "indexer": keys}

    def mix(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        self._check_settings()
        projected = self.project(hidden, angles)
        chosen = self.indexer(hidden, projected.low_rank, angles, step["indexer"])
        if chosen is None:
            return tied_to(self.indexer, self.attend_to_all(projected, step))
        output = self.selected(self._call(chosen, projected, step))
        if self.can_absorb():
            to_values = self.expansions(output.shape[2])[1]
            output = backends.run(HeadProductCall(output, to_values), self.selected.backend)
        return tied_to(self.indexer, self.o_proj(output.flatten(2)))

    def indexer_calls(
        self, hidden: Tensor, angles: Angles, step: OpenStep
    ) -> tuple[IndexerCall, SparseAttentionCall]:
        with torch.no_grad():
            projected = self.project(hidden, angles)
        indexing = self.indexer.call(hidden, projected.low_rank, angles, step)
        with torch.no_grad():
            return indexing, self._call(self.indexer.selector.choose(indexing), projected, step)

    def _call(self, chosen: Tensor, projected: Projected, step: OpenStep) -> SparseAttentionCall:
        """Each query has keys of its own, so none is worth expanding, unless `kv_b_proj` must be called."""
        nope, rotated, _, latent, _ = projected
        keys = stored_keys(latent, latent[..., : self.rank], step["kv"])
        if self.can_absorb():
            to_keys = self.expansions(nope.shape[2])[0]
            nope = backends.run(HeadProductCall(nope, to_keys), self.selected.backend)
        else:
            keys = Keys(*self.expand(keys.joined().key.to(nope.dtype)), None, keys.paging)
        return self.selected.call(torch.cat((nope, rotated), dim=-1), keys, step.places(latent), chosen)

    def _check_settings(self) -> None:
        """A short prefill goes through `attention`, which may do only what `selected` does too."""
        for name in ("window", "keep_first"):
            if value := getattr(self.attention, name):
                raise ValueError(f"{name}={value} has no meaning here: the indexer chooses each query's keys")
        if (softcap := self.attention.softcap) is not None or not self.attention.causal:
            raise ValueError(
                f"attention over chosen keys is causal and has no soft cap, got softcap={softcap} "
                f"and causal={self.attention.causal}"
            )
        self._check_agreement("selected", "scale", "dropout")
