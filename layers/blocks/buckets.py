"""Turns packed sequences into a few padded batches, for the blocks that can take no boundaries."""

import torch
from torch import Tensor

from layers.cache.padding import packed_places


class Buckets:
    """Sorts the sequences by length, and makes batches of the longest, the next 2, the next 4 and so on.

    Each row is padded at its end, which a causal block never looks at. Padding at most doubles the tokens,
    since a batch is no wider than any row of the one before. A graph cannot read the lengths, so it takes
    the bound that the k-th longest of the sequences has at most T / k tokens.
    """

    def __init__(self, cu_seqlens: Tensor, mask: Tensor | None, tokens: Tensor) -> None:
        """`tokens` is `[1, T, ...]`, and `mask` is `[1, T]`. Masked tokens belong to no sequence."""
        total, device = tokens.shape[1], tokens.device
        real = torch.ones(total, dtype=torch.bool, device=device) if mask is None else mask[0]
        sequence, position = packed_places(cu_seqlens, real)
        lengths = sequence.new_zeros(len(cu_seqlens) - 1).index_add(0, sequence, real.long())
        lengths, order = lengths.sort(descending=True, stable=True)
        ranks = [2**level - 1 for level in range(min(len(lengths), total).bit_length())]
        compiling = torch.compiler.is_compiling()
        widths = [total // (rank + 1) for rank in ranks] if compiling else lengths[ranks].tolist()
        self.shapes = [
            (min(rank + 1, len(lengths) - rank), max(width, 1))
            for rank, width in zip(ranks, widths, strict=True)
            if width or rank == 0
        ]
        row_widths = torch.cat([order.new_full((rows,), width) for rows, width in self.shapes])
        starts = torch.zeros_like(order).index_put(
            (order[: len(row_widths)],), row_widths.cumsum(0) - row_widths
        )
        self._order = order[: len(row_widths)]
        self.size = sum(rows * width for rows, width in self.shapes)
        self.slots = (starts[sequence] + position).where(real, self.size)  # one more slot takes the padding

    def sequences(self) -> tuple[Tensor, ...]:
        """Return for each batch the numbers of the sequences in its rows."""
        return self._order.split([rows for rows, _ in self.shapes])

    def split(self, x: Tensor) -> list[Tensor]:
        """Spread `[1, T, ...]` over batches `[rows, width, ...]`, with zeros as padding."""
        spread = x.new_zeros((self.size + 1, *x.shape[2:])).index_put((self.slots,), x[0])
        parts = spread[:-1].split([rows * width for rows, width in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, batches: list[Tensor]) -> Tensor:
        """Undo `split`. The results at masked tokens have no meaning."""
        spread = torch.cat([batch.flatten(0, 1) for batch in batches])
        return spread.index_select(0, self.slots.clamp(max=self.size - 1))[None]
