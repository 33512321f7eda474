"""One storage of one layer. It knows nothing of rows' lengths, so a failed step cannot spoil it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support import checks
from layers._support.torch_state import abandon_recording, outside_inference_mode
from layers.backends.common.page_format import LATENT_SIZE, ROPE_SIZE, page_format
from layers.backends.ops import Kept, Keys, Paging, SplitLatents
from layers.cache.block_table import BlockTable
from layers.cache.spec import Retention


class Moves(NamedTuple):
    """Says which pages go where in new storage. The others hold no token, and are never touched."""

    sources: Tensor
    targets: Tensor
    pages: int  # of the new storage


@dataclass(eq=False)
class Storage:
    """Holds keys and values `[pages, page_size, Nkv, D]`, and each row's kept ones, `[B, K, Nkv, D]`."""

    retention: Retention
    dtype: torch.dtype | None = None  # None takes that of the first keys
    values_in_keys: bool = False  # the values are the leading channels of the keys, and are not stored again
    backend: str | None = None
    value_size: int = 0
    stored: tuple[Tensor, ...] = ()  # the keys and any values, or the two parts of split latents
    kept: tuple[Tensor, ...] = ()

    def tensors(self) -> tuple[Tensor, ...]:
        return self.stored + self.kept

    def nbytes_for(self, tokens: int, table: BlockTable) -> int:
        """Estimate the bytes of one row of `tokens` tokens."""
        slots = tokens if table.window is None else (table.most_pages or 0) * table.page_size
        count = min(self.retention.entries_for(tokens), slots + self.retention.keep_first)
        return count * sum(x[0, 0].nbytes for x in self.stored)

    def blank(self) -> "Storage":
        return type(self)(self.retention, self.dtype, self.values_in_keys, self.backend)

    def pair(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Return the keys and the values of `stored` or of `kept`."""
        return tensors[0], tensors[0][..., : self.value_size] if self.values_in_keys else tensors[1]

    def keys(self, mask: Tensor | None, paging: Paging, kept: Kept | None = None) -> Keys:
        if self._is_split():
            return SplitLatents(self.stored[0], self.stored[1], mask, paging, kept)
        return Keys(*self.pair(self.stored), mask, paging, kept)

    def admit(self, key: Tensor, value: Tensor, table: BlockTable, lengths: Sequence[int] | None) -> None:
        """Check that these tokens are like the earlier ones, and make room for all of `table`.

        `lengths` are those of all its rows. Only a table of fixed size may go without them.
        """
        if not self.stored:
            self._allocate(key, value, table)
            return
        held = self.stored[0]
        pages, _, heads, size = held.shape
        size += self.value_size if self._is_split() else 0
        layout = heads, size, self.value_size, held.dtype, held.device
        if layout != (key.shape[2], key.shape[3], value.shape[3], self.dtype or key.dtype, key.device):
            raise ValueError(
                "the cache holds {} KV heads of {} with values of {}, in {} on {}; ".format(*layout)
                + f"got key {checks.describe(key)} and values of {value.shape[3]}"
            )
        if pages < table.pages:
            assert lengths is not None
            used = table.in_use(range(len(lengths)), [self.retention.entries_for(n) for n in lengths])
            index = held.new_tensor([page for page in used if page < pages], dtype=torch.long)
            self.stored = self._moved(Moves(index, index, table.pages))
        elif not (torch.compiler.is_compiling() or torch.is_inference_mode_enabled()) and held.is_inference():
            # A graph made them in inference mode. An alias from outside it may be written to.
            self.kept = tuple(map(_alias, self.kept))
            self.stored = tuple(map(_alias, self.stored))

    def kept_for(self, count: int) -> tuple[Tensor, ...]:
        """Return the first `count` places of `kept`, which grows to have them."""
        lacking = count - self.kept[0].shape[1]
        if lacking > 0:
            abandon_recording()
            with outside_inference_mode():
                self.kept = tuple([F.pad(x, (0, 0, 0, 0, 0, lacking)) for x in self.kept])
        # There are more places if a step that added some has failed.
        return self.kept if lacking >= 0 else tuple([x[:, :count] for x in self.kept])

    def selected(self, moves: Moves, rows: Tensor) -> "Storage":
        """Copy the pages that `moves` names, and the kept tokens of `rows`."""
        with outside_inference_mode():
            return replace(self, stored=self._moved(moves), kept=tuple(x[rows] for x in self.kept))

    def _moved(self, moves: Moves) -> tuple[Tensor, ...]:
        stored = tuple([self._new_pages(x, moves.pages, x.shape[1], x.dtype) for x in self.stored])
        for new, old in zip(stored, self.stored, strict=True):
            new[moves.targets] = old[moves.sources]
        return stored

    def _allocate(self, key: Tensor, value: Tensor, table: BlockTable) -> None:
        likes, dtype = (key,) if self.values_in_keys else (key, value), self.dtype or key.dtype
        self.value_size = value.shape[3]
        if self.retention.keep_first:
            rows = table.tensor.shape[0]
            self.kept = tuple([x.new_zeros((rows, 0, *x.shape[2:]), dtype=dtype) for x in likes])
        elif self.values_in_keys and self._should_split(key, dtype):
            likes = key[..., self.value_size :], value
        self.stored = tuple([self._new_pages(x, table.pages, table.page_size, dtype) for x in likes])

    def _should_split(self, key: Tensor, dtype: torch.dtype) -> bool:
        sizes = key.shape[2], self.value_size, key.shape[3] - self.value_size
        fits = sizes == (1, LATENT_SIZE, ROPE_SIZE) and dtype == key.dtype and dtype.itemsize == 2
        return fits and page_format(self.backend, key.device).splits_latents

    def _is_split(self) -> bool:
        return self.values_in_keys and len(self.stored) == 2

    def _new_pages(self, like: Tensor, pages: int, page_size: int, dtype: torch.dtype) -> Tensor:
        abandon_recording()  # or a replay would fill the new storage from the old again
        shape, strides, stride = (pages, page_size, *like.shape[2:]), [1] * 4, like.shape[3]
        for axis in reversed(page_format(self.backend, like.device).order):
            strides[axis], stride = stride, stride * shape[axis]
        with outside_inference_mode():
            tensor = like.new_empty_strided(shape, strides, dtype=dtype)
            # Memory that a CPU never touches costs nothing. Another backend's kernel may read whole pages.
            return tensor if like.is_cpu and self.backend in (None, "cpu", "reference") else tensor.zero_()


def _alias(x: Tensor) -> Tensor:
    return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
