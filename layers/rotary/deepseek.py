"""DeepSeek's YaRN module has the constructor and output order of vLLM's Ascend plugin."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import outside_inference_mode
from layers.rotary.arguments import check_max_seq_len, is_batch
from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.base import MOST_ROWS
from layers.rotary.cos_sin_cache import full_width
from layers.rotary.readonly import read_only
from layers.rotary.scaling import yarn_magnitude


class AscendDeepseekScalingRotaryEmbedding(AscendRotaryEmbedding):
    """This module applies YaRN over `max_position_embeddings * scaling_factor` positions.

    With `is_neox_style=False` the rotated channels come back regrouped, the even ones and then the odd
    ones. Scores are unchanged as long as queries and keys both go through this module. As upstream,
    `forward_native` keeps the order.
    """

    _fixed = (
        *AscendRotaryEmbedding._fixed, "scaling_factor", "extrapolation_factor", "attn_factor", "beta_fast",
        "beta_slow", "mscale", "mscale_all_dim", "max_seq_len", "cos_cached", "sin_cached",
    )  # fmt: skip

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
        self.scaling_factor, self.mscale, self.mscale_all_dim = scaling_factor, self.amplitude, mscale_all_dim
        self.extrapolation_factor, self.attn_factor = extrapolation_factor, attn_factor
        self.beta_fast, self.beta_slow = beta_fast, beta_slow
        self.max_seq_len = math.ceil(max_position_embeddings * factor)
        self._wide: tuple[Tensor, tuple[Tensor, Tensor]] | None = None

    @classmethod
    def from_config(
        cls, config: Any, *, layer_type: str | None = None, backend: str | None = None
    ) -> NoReturn:
        raise ValueError("use AscendRotaryEmbedding.from_config, which reads DeepSeek's configs too")

    def forward(  # type: ignore[override]
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor,
        offsets: Tensor | None = None,
        max_seq_len: int | Tensor | None = None,
        *,
        inplace: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Rotate `query`, `[T, N, D]`, and `key`, `[T, Nk, D]`. A key of `[T, D]` returns as `[T, 1, D]`.

        `max_seq_len` lengthens `cos_sin_cache`, `cos_cached` and `sin_cached`. No position needs it.
        """
        if max_seq_len is not None and not torch.compiler.is_compiling():
            self._grow(check_max_seq_len(max_seq_len, MOST_ROWS))
        query, key = super().forward(positions, query, key, offsets, inplace=inplace)
        token_axes = 2 if is_batch(query, self.head_size) else positions.dim()
        if key is not None and key.dim() == token_axes + 1:
            key = key.unflatten(-1, (key.shape[-1] // self.head_size, self.head_size))
        return self._regrouped(query, key, inplace)

    def explain(self, *arguments: Any, max_seq_len: int | Tensor | None = None, **options: Any) -> str:
        """Explain as the base class does. `max_seq_len`, by name, does not affect the operator."""
        return super().explain(*arguments, **options)

    def rotate(
        self, query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor, *, inplace: bool = False
    ) -> tuple[Tensor, Any]:
        return self._regrouped(*super().rotate(query, key, cos, sin, inplace=inplace), inplace)

    @property
    def cos_cached(self) -> Tensor:
        """Return the cosines, `[max_seq_len, rotary_dim]` in `dtype`, laid out `[c, c]`."""
        return read_only(self._widened()[0])

    @property
    def sin_cached(self) -> Tensor:
        return read_only(self._widened()[1])

    def full_length(self) -> int:
        return max(super().full_length(), self.max_seq_len)

    def _grow(self, rows: int) -> None:
        if rows > self.max_seq_len:
            vars(self).update(max_seq_len=rows)
            self._forget_full_cache()

    def _widened(self) -> tuple[Tensor, Tensor]:
        """Build full-width rows once per `cos_sin_cache`. An assigned one may change, so rebuild those."""
        cache, wide = self.cos_sin_cache, self._wide
        if wide is None or wide[0] is not cache or cache is self._assigned:
            with outside_inference_mode():
                wide = self._wide = cache, full_width(cache)
        return wide[1]

    def _regrouped(self, query: Tensor, key: Tensor | None, inplace: bool) -> tuple[Tensor, Any]:
        if self.is_neox_style:
            return query, key
        # Both are read before either is written, since they may share memory.
        new_query, new_key = self._evens_first(query), None if key is None else self._evens_first(key)
        if not inplace:
            return new_query, new_key
        return query.copy_(new_query), None if key is None or new_key is None else key.copy_(new_key)

    def _evens_first(self, x: Tensor) -> Tensor:
        heads, end = x.unflatten(-1, (x.shape[-1] // self.head_size, self.head_size)), self.rotary_dim
        return torch.cat((heads[..., 0:end:2], heads[..., 1:end:2], heads[..., end:]), dim=-1).flatten(-2)
