"""DeepSeek's YaRN rotary module, with the constructor and output order of vLLM's Ascend plugin."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from layers import checks
from layers.rotary.eager import AscendRotaryEmbedding
from layers.rotary.scaling import yarn_magnitude


class AscendDeepseekScalingRotaryEmbedding(AscendRotaryEmbedding):
    """YaRN over `max_position_embeddings * scaling_factor` positions.

    With `is_neox_style=False` the rotated channels come back regrouped, the even ones and then the odd
    ones. Scores are unchanged as long as queries and keys both go through this module.
    """

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        scaling_factor: float,
        dtype: torch.dtype | None,
        *,
        extrapolation_factor: float = 1,
        attn_factor: float = 1,
        beta_fast: float = 32,
        beta_slow: float = 1,
        mscale: float = 1,
        mscale_all_dim: float = 0,
        backend: str | None = None,
    ) -> None:
        checks.one_of("extrapolation_factor", extrapolation_factor, (1,))
        factor = checks.positive("scaling_factor", scaling_factor)
        above = yarn_magnitude(factor, checks.positive("mscale", mscale, or_zero=True))
        below = yarn_magnitude(factor, checks.positive("mscale_all_dim", mscale_all_dim, or_zero=True))
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "beta_fast": beta_fast,
            "beta_slow": beta_slow,
            "attention_factor": checks.positive("attn_factor", attn_factor) * above / below,
        }
        super().__init__(
            head_size,
            rotary_dim,
            max_position_embeddings,
            base,
            is_neox_style,
            dtype,
            scaling=scaling,
            backend=backend,
        )
        self.scaling_factor = scaling_factor

    @classmethod
    def from_config(
        cls, config: Any, *, layer_type: str | None = None, backend: str | None = None
    ) -> NoReturn:
        raise ValueError("use AscendRotaryEmbedding.from_config, which reads DeepSeek's configs too")

    def forward(  # type: ignore[override]
        self, positions: Tensor, query: Tensor, key: Tensor, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`query` is `[T, N, D]`. `key` is `[T, Nk, D]`, or `[T, D]`, which comes back as `[T, 1, D]`."""
        query, key = super().forward(positions, query, key, offsets)
        if key is not None and key.dim() == positions.dim() + 1:
            key = key.unflatten(-1, (key.shape[-1] // self.head_size, self.head_size))
        return self._regrouped(query), self._regrouped(key)

    def rotate(
        self, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, *, inplace: bool = False
    ) -> tuple[Tensor, Any]:
        query, key = super().rotate(query, key, cos, sin, inplace=inplace)
        return self._regrouped(query, inplace), self._regrouped(key, inplace)

    @property
    def cos_cached(self) -> Tensor:
        """`[full length, rotary_dim]` in `dtype`, laid out `[c, c]`."""
        return self.cos_sin_cache.chunk(2, dim=-1)[0].repeat(1, 2)

    @property
    def sin_cached(self) -> Tensor:
        return self.cos_sin_cache.chunk(2, dim=-1)[1].repeat(1, 2)

    def _regrouped(self, x: Tensor | None, inplace: bool = False) -> Any:
        if x is None or self.is_neox_style:
            return x
        heads, end = x.unflatten(-1, (x.shape[-1] // self.head_size, self.head_size)), self.rotary_dim
        result = torch.cat((heads[..., 0:end:2], heads[..., 1:end:2], heads[..., end:]), dim=-1).flatten(-2)
        return x.copy_(result) if inplace else result
