"""The calls that attend to keys and store them. One record serves our caches, callers' pages and no cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support.allocation import new_result
from layers._support.torch_state import needs_gradient

NOWHERE = 2**62  # a position past the end of any sequence


@dataclass
class Paging:
    """Says where the tokens of R rows lie in `[pages, page_size, ...]`. A row ends with the call's own.

    The table is circular: a row that outgrows it starts again at its first page, which is how a window
    reuses the pages behind it. The call's tokens are `[R, S]`, or with `cu_seqlens` packed as `[1, T]`.
    """

    table: Tensor  # int32 [R, width]
    page_size: int
    lengths: Tensor  # int64 [R]
    cu_seqlens: Tensor | None = None  # int64 [R + 1], from 0 to T
    # Copies of the last two for a paging on a device, where reading them would wait for it.
    on_host: tuple[Tensor, Tensor | None] | None = None
    _new_places: tuple[Tensor, Tensor] | None = None

    @property
    def slots(self) -> int:
        """The table can hold this many tokens of a row."""
        return self.table.shape[1] * self.page_size

    def locate(self, positions: Tensor, rows: Tensor | int | None = None) -> tuple[Tensor, Tensor]:
        """Find the page and slot of `positions`, which is `[R, n]` unless `rows` says whose they are."""
        if rows is None:
            rows = torch.arange(self.table.shape[0], device=self.table.device)[:, None]
        columns = positions // self.page_size % self.table.shape[1]
        return self.table[rows, columns].long(), positions % self.page_size

    def last_positions(self, count: int) -> Tensor:
        """Return `[R, count]`, which is negative where a row is shorter."""
        return self.lengths[:, None] + torch.arange(-count, 0, device=self.lengths.device)

    def new_places(self, tokens: int) -> tuple[Tensor, Tensor]:
        """Locate the call's own tokens, in their shape. All layers of a step share the answer."""
        if self._new_places is None:
            if self.cu_seqlens is None:
                self._new_places = self.locate(self.last_positions(tokens))
            else:
                rows, positions = packed_positions(self.lengths, self.cu_seqlens, tokens)
                self._new_places = self.locate(positions[None], rows[None])
        return self._new_places

    def is_on_host(self) -> bool:
        """Say whether `read` is free."""
        return not torch.compiler.is_compiling() and (self.lengths.is_cpu or self.on_host is not None)

    def read(self, tokens: int) -> tuple[list[int], list[int]]:
        """Return each row's length, and how many of its tokens are the call's own."""
        lengths, cu_seqlens = self.on_host or (self.lengths, self.cu_seqlens)
        if cu_seqlens is None:
            return lengths.tolist(), [tokens] * len(lengths)
        return lengths.tolist(), [end - begin for begin, end in pairwise(cu_seqlens.tolist())]


def packed_positions(lengths: Tensor, cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return the row and the position of each packed token, `[T]`, given the lengths after them."""
    numbers = torch.arange(tokens, device=cu_seqlens.device)
    rows = torch.searchsorted(cu_seqlens, numbers, right=True) - 1
    return rows, numbers + (lengths - cu_seqlens[1:])[rows]


class Kept(NamedTuple):
    """Holds the first real tokens of each sequence, which stay visible outside the window."""

    key: Tensor  # [sequences, K, Nkv, D]
    value: Tensor
    positions: Tensor  # [sequences, K], rising. NOWHERE, or in a cache any future position, for none
    rows: Tensor | None = None  # which rows of `key` and `value` the sequences have, if not all in order

    def in_order(self) -> "Kept":
        return self if self.rows is None else Kept(self.key[self.rows], self.value[self.rows], self.positions)


class Keys(NamedTuple):
    """Holds keys and values `[pages, page_size, Nkv, D]`. Without `paging`, each batch row is one page.

    `mask` is `[pages, page_size]`, true for a real token. With `paging`, zeros lie under it, while the
    slots that no query reaches may hold anything.
    """

    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    paging: Paging | None = None
    kept: Kept | None = None

    def key_size(self) -> int:
        return self.key.shape[3]

    def joined(self) -> "Keys":
        """Return keys whose `key` has all their channels, which only `SplitLatents` need to copy for."""
        return self

    def cleaned(self) -> "Keys":
        """Put zeros under the mask, since a weight of zero does not cancel a NaN."""
        if self.mask is None or self.paging is not None:
            return self
        real = self.mask[:, :, None, None]
        return Keys(self.key.where(real, 0), self.value.where(real, 0), self.mask, None, self.kept)

    def last(self, count: int) -> "Keys":
        """Copy the last `count` tokens of each paged row, as one page. A shorter row starts masked."""
        paging, kept = self.paging, self.kept
        assert paging is not None
        positions = paging.last_positions(count)
        places = paging.locate(positions.clamp(min=0))
        key, value = self.key[places], self.value[places]
        mask = None if self.mask is None else self.mask[places]
        if not (paging.is_on_host() and min(paging.read(0)[0]) >= count):
            begun = positions >= 0
            key, value = (x.masked_fill_(~begun[:, :, None, None], 0) for x in (key, value))
            mask = begun if mask is None else mask & begun
        if kept is not None:
            kept = kept._replace(positions=kept.positions - positions[:, :1])
        if paging.cu_seqlens is None:
            return Keys(key, value, mask, None, kept)
        table = torch.arange(key.shape[0], dtype=torch.int32, device=key.device)[:, None]
        on_host = paging.on_host and (torch.full_like(paging.on_host[0], count), paging.on_host[1])
        own = Paging(table, count, torch.full_like(paging.lengths, count), paging.cu_seqlens, on_host)
        return Keys(key, value, mask, own, kept)


class SplitLatents(Keys):
    """Holds paged latents in two parts. A key is its `value`, followed by the rotated channels in `key`.

    Only a backend whose `PageFormat` asks for them gets these, and the reference.
    """

    def key_size(self) -> int:
        return self.value.shape[3] + self.key.shape[3]

    def joined(self) -> Keys:
        key = torch.cat((self.value, self.key), dim=3)
        return Keys(key, key[..., : self.value.shape[3]], *self[2:])

    def last(self, count: int) -> Keys:
        return SplitLatents(*Keys(*self).last(count)).joined()


class AttentionCall(NamedTuple):
    """Attends `query`, `[B, Sq, N, D]`, the last tokens of `keys`; gives `[B, Sq, N, Dv]` in its dtype.

    Paged keys may have a dtype of their own. For keys that are not paged, `cu_seqlens_k` bounds
    the sequences packed into the only batch row, in int64 on the host, and `cu_seqlens_q` their queries
    if those are not simply the last tokens. A sequence's last query stands at its last key, so with more
    queries than keys the first ones stand before its first key. A query that sees no key gives zeros.
    """

    query: Tensor
    keys: Keys
    window: int | None
    causal: bool
    scale: float
    softcap: float | None
    dropout: float
    sinks: Tensor | None
    kept_query: Tensor | None
    cu_seqlens_k: Tensor | None
    cu_seqlens_q: Tensor | None = None
    # For paged keys, int64 [R]: where each row's keys begin. Only with it may a row have more queries.
    first_keys: Tensor | None = None
    # [N] or [sequences, N]. After the soft cap, a score loses its slope times the distance to the key.
    alibi_slopes: Tensor | None = None
    window_ahead: int | None = None  # unless `causal`, it replaces `window` on the side of the later keys
    # Appends each row's log-sum-exp, inf for no key, as a last channel, and makes the result float32 or
    # wider. As one tensor, the two pass through every wrapper and take their gradients together.
    with_lse: bool = False

    def result_form(self) -> tuple[tuple[int, ...], torch.dtype]:
        """Return the shape and the dtype of the call's result."""
        query, channels = self.query, self.keys.value.shape[3]
        if self.with_lse:
            return (*query.shape[:3], channels + 1), torch.promote_types(query.dtype, torch.float32)
        return (*query.shape[:3], channels), query.dtype

    def new_result(self) -> Tensor:
        return new_result(self.query, *self.result_form())

    def reach(self) -> tuple[int, int]:
        """Return how far back and how far ahead a query sees."""
        keys = self.keys
        slots = keys.key.shape[1] if keys.paging is None else keys.paging.slots
        span = slots if self.window is None else self.window - 1
        if self.causal:
            return span, 0
        window = self.window_ahead or self.window
        return span, NOWHERE if window is None else window - 1

    def sees_kept(self, queries: Tensor, kept: Tensor) -> Tensor:
        """Mark the `kept` positions, `[B, K]`, that are outside the windows of `queries`, `[B or 1, Sq]`."""
        (behind, ahead), distance = self.reach(), queries[:, :, None] - kept[:, None]
        if self.causal:
            return distance > behind
        return (distance > behind) | ((distance < -ahead) & (kept[:, None] != NOWHERE))

    def needs_gradient(self) -> bool:
        return needs_gradient(self.query, self.keys.key, self.keys.value, self.sinks, self.kept_query)

    def operands(self) -> list[Tensor | None]:
        """List the tensors that may have a gradient."""
        keys = self.keys
        kept = (None, None) if keys.kept is None else keys.kept[:2]
        return [self.query, keys.key, keys.value, self.sinks, self.kept_query, *kept]

    def with_operands(self, operands: Sequence[Any]) -> "AttentionCall":
        query, key, value, sinks, kept_query, kept_key, kept_value = operands
        kept = self.keys.kept and self.keys.kept._replace(key=kept_key, value=kept_value)
        keys = self.keys._replace(key=key, value=value, kept=kept)
        return self._replace(query=query, keys=keys, sinks=sinks, kept_query=kept_query)

    def sequences(self) -> list[tuple[int, int, int]]:
        """List the positions of each sequence's first key, first query and end.

        Without `paging` these hold for every batch row alike. With it they are read back, if need be.
        """
        queries, length = self.query.shape[1], self.keys.key.shape[1]
        if self.keys.paging is not None:
            ends, counts = self.keys.paging.read(queries)
            begins = [0] * len(ends) if self.first_keys is None else self.first_keys.tolist()
            return [(begin, end - own, end) for begin, own, end in zip(begins, counts, ends, strict=True)]
        if self.cu_seqlens_k is None:
            return [(0, length - queries, length)]
        bounds = pairwise(self.cu_seqlens_k.tolist())
        if self.cu_seqlens_q is None:
            return [(begin, max(begin, length - queries), end) for begin, end in bounds]
        counts = self.cu_seqlens_q.diff().tolist()
        return [(begin, end - own, end) for (begin, end), own in zip(bounds, counts, strict=True)]

    def keys_in_reach(self) -> int:
        """Bound how many of its last keys a row's queries may see. Nothing is read back for this."""
        paging = self.keys.paging
        if paging is None:
            return min(self.keys.key.shape[1], self.query.shape[1] + self.reach()[0])
        return span_of(paging, self.query.shape[1], self.window, paging.slots)


def span_of(paging: Paging, tokens: int, window: int | None, most: int) -> int:
    """Bound how many of its last keys a row's own tokens may see, by `most`, the window and the lengths."""
    behind = most if window is None else window - 1
    if not paging.is_on_host():
        return min(most, tokens + behind)
    rows = zip(*paging.read(tokens), strict=True)
    return max(min(length, own + behind) for length, own in rows if own)


class StoreCall(NamedTuple):
    """Writes `key` and `value`, shaped like the queries of an `AttentionCall`, as the last tokens of `pages`.

    There is no `value` if it is a part of the key. No row has more tokens than its table has slots.
    Where the mask of `pages` says that a token is not real, zeros are written.
    """

    key: Tensor
    value: Tensor | None
    pages: Keys
    enabled: Tensor | None = None  # in a graph: a flag that, if false, leaves the pages as they are
