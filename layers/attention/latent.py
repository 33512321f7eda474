"""Multi-head latent attention, as in DeepSeek V2 and V3."""

import torch
from torch import Tensor, nn

from layers.attention.cache import KVCache
from layers.attention.window import SlidingWindowAttention
from layers.fusion import is_plain
from layers.linear import Linear, project
from layers.norm import RMSNorm
from layers.rotary.angles import Angles

_LATENT_EPS = 1e-6  # fixed in the published models, whatever their rms_norm_eps


class LatentAttention(nn.Module):
    """Every head's keys and values are linear in one latent per token, which is all that the cache holds.

    Many queries at once expand the latents into heads. A few attend to the latents directly, with the
    key expansion absorbed into the queries and the value expansion applied to the output.
    """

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

    def new_cache(self, *, rollback: int = 0, max_length: int | None = None) -> KVCache:
        return KVCache(
            self.absorbed.window, self.absorbed._kept_count(), rollback, max_length, values_in_keys=True
        )

    def forward(
        self,
        hidden: Tensor,
        angles: Angles,
        cache: KVCache | None = None,
        key_mask: Tensor | None = None,
        *,
        norm: RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`hidden` is `[B, S, hidden_size]`. `norm` and `residual` are fused into the projections."""
        if self.compresses_queries:
            query, latent = project(hidden, self.q_a_proj, self.kv_a_proj_with_mqa, norm=norm)
            (query,) = project(query, self.q_b_proj, norm=self.q_a_layernorm)
        else:
            query, latent = project(hidden, self.q_proj, self.kv_a_proj_with_mqa, norm=norm)
        query = query.unflatten(-1, (-1, self.plain_size + self.rotary_size))
        plain, turned = query.split([self.plain_size, self.rotary_size], dim=-1)
        latent, turned_key = latent[:, :, None].split([self.rank, self.rotary_size], dim=-1)
        turned, turned_key, kept_turned = angles.apply(turned, turned_key)
        latent = torch.cat((self.kv_a_layernorm(latent), turned_key), dim=-1)  # [B, S, 1, rank + rotary]

        absorb = cache is not None and self._should_absorb(hidden.shape[1], cache)
        if absorb:
            expansion = self.kv_b_proj.weight.to(plain.dtype).unflatten(
                0, (-1, self.plain_size + self.value_size)
            )
            to_keys, to_values = expansion.split([self.plain_size, self.value_size], dim=1)
            plain = torch.einsum("bsnd,ndr->bsnr", plain, to_keys)
        query = torch.cat((plain, turned), dim=-1)
        kept_query = None if kept_turned is None else torch.cat((plain, kept_turned), dim=-1)
        if absorb:
            values = latent[..., : self.rank]
            output = self.absorbed(
                query, latent, values, cache=cache, key_mask=key_mask, kept_query=kept_query
            )
            output = torch.einsum("bsnr,ndr->bsnd", output, to_values)
        else:
            output = self._attend_expanded(query, kept_query, latent, cache, key_mask)
        return project(output.flatten(2), self.o_proj, residual=residual)[0]

    def _should_absorb(self, queries: int, cache: KVCache) -> bool:
        # Absorbing reads the weight instead of calling its module, which a hook or an adapter would miss.
        if not is_plain(self.kv_b_proj, Linear) or self.kv_b_proj.bias is not None:
            return False
        # Multiplications per head and cached token: to attend in the wider space, and to expand instead.
        expanded_size = self.plain_size + self.value_size
        cheaper = queries * (2 * self.rank - expanded_size) < self.rank * expanded_size
        return queries == 1 or (cheaper and cache._ring is not None)

    def _attend_expanded(
        self,
        query: Tensor,
        kept_query: Tensor | None,
        latent: Tensor,
        cache: KVCache | None,
        key_mask: Tensor | None,
    ) -> Tensor:
        latents, mask, values = latent, key_mask, latent[..., : self.rank]
        if cache is not None:
            self.absorbed._check_cached_call(cache, None, query, latent)
            ring = cache._admit(latent, values, self.absorbed.window, self.absorbed._kept_count())
            latents, _, mask = cache._joined(ring, latent, values, key_mask)[:3]
        compressed, turned = latents.split([self.rank, self.rotary_size], dim=-1)
        heads = self.kv_b_proj(compressed[:, :, 0]).unflatten(-1, (-1, self.plain_size + self.value_size))
        plain, value = heads.split([self.plain_size, self.value_size], dim=-1)
        key = torch.cat((plain, turned.expand(*plain.shape[:3], -1)), dim=-1)
        output = self.attention(query, key, value, key_mask=mask, kept_query=kept_query)
        if cache is not None:
            ring.append(latent, values, key_mask, self.absorbed.backend)
        return output
