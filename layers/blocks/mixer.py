"""The call that the five blocks which mix tokens share."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from layers._support import checks
from layers._support.cu_seqlens import checked_cu_seqlens
from layers._support.torch_state import abandon_recording
from layers.blocks.base import Block, check_hidden
from layers.blocks.buckets import Buckets
from layers.cache.kv_cache import KVCache
from layers.cache.padding import NO_PADDING
from layers.cache.paged_kv import PagedKV
from layers.cache.protocol import Cache, OpenStep, open_step
from layers.cached_layer import CachedLayer
from layers.rotary.angles import Angles, AngleSpec
from layers.rotary.ascend import AscendRotaryEmbedding
from layers.rotary.base import RotaryBase
from layers.settings import Check

Mix = Callable[[Tensor, Angles, OpenStep], Tensor]


def _rotary(name: str, value: object) -> RotaryBase:
    if not isinstance(value, RotaryBase):
        raise ValueError(
            f"{name} must be a rotary module such as AscendRotaryEmbedding, got {type(value).__name__}"
        )
    return value


class Mixer(Block, CachedLayer):
    """Handles padding, packing, positions and the cache, so that a subclass writes only `mix`."""

    rotary: RotaryBase
    _rotates: ClassVar[bool] = True
    _fixed: ClassVar[tuple[str, ...]] = ("hidden_size",)
    _checks: ClassVar[Mapping[str, Check]] = {"rotary": _rotary}

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = checks.integer("hidden_size", hidden_size)

    def forward(
        self,
        hidden: Tensor,
        *,
        positions: Tensor | Angles | None = None,
        cache: Cache | None = None,
        key_mask: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Map `[B, S, hidden_size]`, or packed `[T, hidden_size]`, to the same shape.

        Args:
            positions: `[B, S]`, `[1, S]` or `[S]`. The default counts each row's real tokens, on from its
                cache, and anew in each packed sequence. A decoder passes `Angles` that its layers share.
            cache: From `new_cache`. It is continued and extended, and is for inference only.
            key_mask: `[B, S]` or `[T]`, true or 1 for a real token. Each row gives what it would without its
                padding, and zeros at the padding.
            cu_seqlens: `[sequences + 1]`, the boundaries of packed sequences from 0 to T.
        """
        return self._each_token(self.mix, hidden, positions, cache, key_mask, cu_seqlens)

    def mix(self, hidden: Tensor, angles: Angles, step: OpenStep) -> Tensor:
        """Map `[B, S, hidden_size]` to the same shape. Any mask and boundaries are in `step`."""
        raise NotImplementedError

    def angle_spec(self) -> AngleSpec:
        """Say which angles `mix` needs beside those of its tokens."""
        return AngleSpec()

    def _each_token(
        self, mix: Mix, hidden: Tensor, positions: Tensor | Angles | None, cache: Cache | None,
        mask: Tensor | None, cu_seqlens: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """Check the arguments of `forward`, and return what `mix` gives for each token."""
        check_hidden(hidden, self.hidden_size)
        _check_layout(hidden, positions, cache, cu_seqlens)
        if isinstance(cache, KVCache) and cache.spec != self.cache_spec():
            raise ValueError("the cache was made for another block; take it from this one's own new_cache()")
        if mask is not None:
            mask = checks.token_mask("key_mask", mask, hidden.shape[:-1], hidden.device)
            hidden = hidden.where(mask[..., None], 0)  # a NaN there would survive a weight of zero
        is_packed = hidden.dim() == 2
        if is_packed:
            hidden, mask = hidden[None], None if mask is None else mask[None]

        if hidden.numel() == 0:
            output = hidden.clone()
        elif cu_seqlens is None or not self._unpads(mask):
            output = self._rows(mix, hidden, positions, cache, mask, cu_seqlens)
        else:
            buckets = Buckets(checked_cu_seqlens(cu_seqlens, hidden.shape[1]), mask, hidden)
            rows = buckets.split(hidden)
            own = [None] * len(rows) if positions is None else buckets.split(_full(positions, hidden))
            output = buckets.join([self._rows(mix, *pair) for pair in zip(rows, own, strict=True)])
        if mask is not None:
            output = output.where(mask[..., None], 0)
        return output.squeeze(0) if is_packed else output

    def _rows(
        self, mix: Mix, hidden: Tensor, positions: Tensor | Angles | None, cache: Cache | None = None,
        mask: Tensor | None = None, cu_seqlens: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        with open_step(cache, hidden, mask, cu_seqlens, unpad=self._unpads(mask)) as step:
            if positions is not None and step.padding is not NO_PADDING:
                positions = step.padding.remove(_full(positions, hidden))
            hidden = step.padding.remove(hidden)
            angles = self._angles(hidden, positions, step) if self._rotates else None
            return step.padding.restore(mix(hidden, angles, step))  # type: ignore[arg-type]

    def _unpads(self, mask: Tensor | None) -> bool:
        """Padding that is only masked would still take up places in a window."""
        return not self._takes_masks or (mask is not None and getattr(self, "window", None) is not None)

    def _angles(self, hidden: Tensor, positions: Tensor | Angles | None, step: OpenStep) -> Angles:
        spec = self.angle_spec()
        if isinstance(positions, Angles):
            if positions.rotary is self.rotary and positions.spec == spec:
                return positions
            abandon_recording()  # a replay refreshes only the angles that the decoder gathered
            positions = positions.positions
        if positions is not None and positions.dim() == 1:
            positions = positions[None]
        return Angles.gather(self.rotary, spec, hidden, step, positions)


def rotary_or_default(
    rotary: RotaryBase | None, size: int, name: str, backend: str | None, rotated: int | None = None
) -> RotaryBase:
    """Return a rotary module for heads of `size`. `name` is the argument that gave the size."""
    checks.integer(name, size, 2)
    if rotary is None:
        return AscendRotaryEmbedding(size, max(2, (rotated or size) // 2 * 2), backend=backend)
    if _rotary("rotary", rotary).head_size != size:
        raise ValueError(f"rotary must be for the {name} of {size}, got one for {rotary.head_size}")
    return rotary


def head_size_for(rotary: RotaryBase | None, default: int, name: str, value: int | None) -> int:
    """Return the size that was given, or else that of the rotary module, or else `default`."""
    if value is None:
        value = default if rotary is None else _rotary("rotary", rotary).head_size
    return checks.integer(name, value, 2)


def _check_layout(
    hidden: Tensor, positions: Tensor | Angles | None, cache: Cache | None, cu_seqlens: Tensor | None
) -> None:
    if hidden.dim() not in (2, 3):
        raise ValueError(f"hidden must be [B, S, hidden_size] or [T, hidden_size], got {list(hidden.shape)}")
    if isinstance(cache, PagedKV):
        raise ValueError("cache must come from this block's new_cache(), got a PagedKV")
    if cu_seqlens is not None and cache is not None:
        raise ValueError("a cache cannot be used with cu_seqlens; pad the rows and pass key_mask")
    batch, tokens = hidden.shape[0] if hidden.dim() == 3 else 1, hidden.shape[-2]
    if cu_seqlens is not None and batch != 1:
        raise ValueError(f"cu_seqlens needs packed tokens or a batch of one row, got {list(hidden.shape)}")
    if positions is None or isinstance(positions, Angles):
        return
    checks.integer_tensor("positions", positions)
    rows = positions.shape[0] if positions.dim() == 2 else 1
    if positions.dim() not in (1, 2) or positions.shape[-1] != tokens or (rows != 1 and rows != batch):
        raise ValueError(f"positions must be [{tokens}] or [{batch}, {tokens}], got {list(positions.shape)}")


def _full(positions: Tensor | Angles, hidden: Tensor) -> Tensor:
    """Return one position for each token of `hidden`, on its device."""
    values = positions.positions if isinstance(positions, Angles) else positions
    return values.to(hidden.device, torch.long).expand(hidden.shape[:2])
