"""Multi-head latent attention, as in DeepSeek V2 and V3."""

from typing import NamedTuple

import torch
from torch import Tensor

from layers import backends
from layers._support import checks
from layers._support.fast_path import is_plain, replay_safe
from layers.attention.sliding_window import Found, SlidingWindowAttention, kind_of
from layers.backends.ops import HeadMatrices, HeadProductCall, Kept, Keys
from layers.backends.ops.attention import span_of
from layers.cache.kv_cache import KVCache
from layers.cache.step_metadata import LayerCache
from layers.linear import Linear, project
from layers.norm import RMSNorm
from layers.quantization.tensor import WEIGHT_TYPES
from layers.rotary.angles import Angles
from layers.settings import Configured

_LATENT_EPS = 1e-6  # fixed in the published models, whatever their rms_norm_eps


class Projected(NamedTuple):
    plain: Tensor  # [B, S, N, plain]: the part of each query that does not turn
    turned: Tensor
    kept_turned: Tensor | None
    latent: Tensor  # [B, S, 1, rank + rotary]
    low_rank: Tensor | None  # what the queries were expanded from


@replay_safe
class LatentAttention(Configured):
    """Every head's keys and values are linear in one latent per token, which is all that the cache holds.

    Many queries at once expand the latents into heads. A few attend to the latents directly, with the
    key expansion absorbed into the queries and the value expansion applied to the output.
    """

    _fixed = ("rank", "plain_size", "rotary_size", "value_size", "compresses_queries")

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        scale: float,
        bias: bool = False,
        window: int | None = None,
        keep_first: int = 0,
        dropout: float = 0.0,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.rank, self.plain_size, self.rotary_size = kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim
        self.value_size, self.compresses_queries = v_head_dim, q_lora_rank is not None
        head_size = qk_nope_head_dim + qk_rope_head_dim
        if q_lora_rank is None:
            self.q_proj = Linear(hidden_size, num_heads * head_size, False, backend)
        else:
            self.q_a_proj = Linear(hidden_size, q_lora_rank, bias, backend)
            self.q_a_layernorm = RMSNorm(q_lora_rank, _LATENT_EPS, backend)
            self.q_b_proj = Linear(q_lora_rank, num_heads * head_size, False, backend)
        self.kv_a_proj_with_mqa = Linear(hidden_size, kv_lora_rank + qk_rope_head_dim, bias, backend)
        self.kv_a_layernorm = RMSNorm(kv_lora_rank, _LATENT_EPS, backend)
        self.kv_b_proj = Linear(kv_lora_rank, num_heads * (qk_nope_head_dim + v_head_dim), False, backend)
        self.o_proj = Linear(num_heads * v_head_dim, hidden_size, bias, backend)

        def attention(size: int, kv_heads: int) -> SlidingWindowAttention:
            return SlidingWindowAttention(
                num_heads,
                size,
                window,
                num_kv_heads=kv_heads,
                scale=scale,
                keep_first=keep_first,
                dropout=dropout,
                backend=backend,
            )

        self.attention = attention(head_size, num_heads)
        self.absorbed = attention(kv_lora_rank + qk_rope_head_dim, 1)

    def new_cache(
        self, *, rollback: int = 0, max_length: int | None = None, dtype: torch.dtype | None = None
    ) -> KVCache:
        layer = self.absorbed
        return KVCache(
            *kind_of(layer), rollback, max_length, values_in_keys=True, dtype=dtype, backend=layer.backend
        )

    def forward(
        self,
        hidden: Tensor,
        angles: Angles,
        cache: KVCache | LayerCache | None = None,
        key_mask: Tensor | None = None,
    ) -> Tensor:
        """`hidden` is `[B, S, hidden_size]`."""
        if not isinstance(cache, KVCache):
            return self._attend(hidden, angles, cache, key_mask)
        step = cache.manager.plan(hidden, key_mask)
        output = self._attend(hidden, angles, step.layer(0), None)
        cache.manager.commit(step)
        return output

    def project(self, hidden: Tensor, angles: Angles) -> Projected:
        low_rank = None
        if self.compresses_queries:
            low_rank, latent = project(hidden, self.q_a_proj, self.kv_a_proj_with_mqa)
            low_rank = self.q_a_layernorm(low_rank)
            query = self.q_b_proj(low_rank)
        else:
            query, latent = project(hidden, self.q_proj, self.kv_a_proj_with_mqa)
        query = query.unflatten(-1, (-1, self.plain_size + self.rotary_size))
        plain, turned = query.split([self.plain_size, self.rotary_size], dim=-1)
        latent, turned_key = latent[:, :, None].split([self.rank, self.rotary_size], dim=-1)
        turned, turned_key, kept_turned = angles.apply(turned, turned_key)
        latent = torch.cat((self.kv_a_layernorm(latent), turned_key), dim=-1)
        return Projected(plain, turned, kept_turned, latent, low_rank)

    def _attend(
        self, hidden: Tensor, angles: Angles, cache: LayerCache | None, key_mask: Tensor | None
    ) -> Tensor:
        return self.attend_to_all(self.project(hidden, angles), cache, key_mask)

    def attend_to_all(
        self, projected: Projected, cache: LayerCache | None, key_mask: Tensor | None
    ) -> Tensor:
        plain, turned, kept_turned, latent, _ = projected
        self._check_agreement()
        backend, absorb = self.absorbed.backend, cache is not None and self._should_absorb(latent, cache)
        if absorb:
            to_keys, to_values = self.expansions(plain.shape[2])
            plain = backends.run(HeadProductCall(plain, to_keys), backend)
        query = torch.cat((plain, turned), dim=-1)
        kept_query = None if kept_turned is None else torch.cat((plain, kept_turned), dim=-1)
        if absorb:
            output = self.absorbed(
                query, latent, latent[..., : self.rank], cache=cache, kept_query=kept_query
            )
            output = backends.run(HeadProductCall(output, to_values), backend)
        elif cache is None:
            output = self.attention(query, *self.expand(latent), key_mask=key_mask, kept_query=kept_query)
        else:
            output = self._attend_expanded(query, kept_query, latent, cache)
        return self.o_proj(output.flatten(2))

    def _check_agreement(self) -> None:
        """A setting that only one of the two layers got would hold for some steps and not for others."""
        expanded, absorbed = self.attention, self.absorbed
        for name in ("window", "scale", "causal", "softcap", "keep_first", "dropout"):
            first, second = getattr(expanded, name), getattr(absorbed, name)
            if first != second:
                raise ValueError(
                    f"attention.{name} and absorbed.{name} must be equal, got {first} and {second}"
                )

    def can_absorb(self) -> bool:
        """Absorbing reads the weight instead of calling its module, which a hook or an adapter would miss."""
        linear = self.kv_b_proj
        return is_plain(linear, Linear) and linear.bias is None and type(linear.weight) in WEIGHT_TYPES

    def _should_absorb(self, latent: Tensor, cache: LayerCache) -> bool:
        if not self.can_absorb():
            return False
        # Multiplications per head and cached token: to attend in the wider space, and to expand instead.
        queries, rows = latent.shape[0] * latent.shape[1], cache.batch.paging.lengths.shape[0]
        expanded_size = self.plain_size + self.value_size
        cheaper = queries * (2 * self.rank - expanded_size) < rows * self.rank * expanded_size
        return queries == rows or (cheaper and bool(cache.pages.stored))

    def expansions(self, heads: int) -> tuple[HeadMatrices, HeadMatrices]:
        """The parts of `kv_b_proj` that take a query from `plain` to `rank`, and an output on to `value`."""
        weight, shape = self.kv_b_proj.weight, (heads * (self.plain_size + self.value_size), self.rank)
        if weight.shape != shape:
            raise ValueError(f"the weight of kv_b_proj must be {list(shape)}, got {list(weight.shape)}")
        plain, value = self.plain_size, self.value_size
        return HeadMatrices(weight, 0, plain, False), HeadMatrices(weight, plain, value, True)

    def expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """`[B, S, 1, rank + rotary]` to the keys and the values of every head."""
        compressed, turned = latents.split([self.rank, self.rotary_size], dim=-1)
        heads = self.kv_b_proj(compressed[:, :, 0]).unflatten(-1, (-1, self.plain_size + self.value_size))
        plain, value = heads.split([self.plain_size, self.value_size], dim=-1)
        return torch.cat((plain, turned.expand(*plain.shape[:3], -1)), dim=-1), value

    def _attend_expanded(
        self, query: Tensor, kept_query: Tensor | None, latent: Tensor, cache: LayerCache
    ) -> Tensor:
        checks.no_gradient(query, latent)
        layer = self.attention
        keys = cache.extend(kind_of(layer), latent, latent[..., : self.rank], layer.backend)
        if keys.paging is not None:
            keys = keys.last(span_of(keys.paging, query.shape[1], layer.window, keys.paging.slots))
        kept = keys.kept and keys.kept.in_order()
        if kept is not None:
            kept = Kept(*self.expand(kept.key.to(query.dtype)), kept.positions)
        expanded = Keys(*self.expand(keys.key.to(query.dtype)), keys.mask, keys.paging, kept)
        return layer(query, None, None, cache=Found(expanded, query.shape), kept_query=kept_query)
