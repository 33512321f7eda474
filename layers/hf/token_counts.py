"""Sparse models have no mask. They describe padding and packing by the real tokens up to each slot."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.hf.mask import MaskPattern


class TokenCounts:
    """This reads the result of transformers' `create_compression_mask`, for a call of `queries` tokens.

    That is `[B, 1 + slots]`, or one dimension for packed documents, where the count jumps at each new one.
    Negative numbers at its front stand for unused room. A token's rank is its count less one.
    """

    def __init__(self, counts: Tensor, queries: int) -> None:
        self.packed, self.counts = counts.dim() == 1, torch.atleast_2d(counts)
        own = self.counts[:, -queries - 1 :]
        self.steps = own.diff(dim=1)
        self.seen = own[:, 1:].where(self.steps > 0, 0)  # [B, S]: each query's count, or 0 for padding

    def documents(self) -> list[tuple[int, int, int]]:
        """List each document's first query, its end, and the rank of its first token."""
        queries = self.seen.shape[1]
        if not self.packed:
            return [(0, queries, 0)]
        starts = sorted({0, *(self.steps[0] > 1).nonzero()[:, 0].tolist()})
        return list(zip(starts, [*starts[1:], queries], (self.seen[0, starts] - 1).tolist(), strict=True))

    def visible(self) -> Tensor:
        """Count the tokens that each query could see, as `[B, S]`."""
        return (self.seen - (self.seen - 1).where(self.steps > 1, 0).cummax(dim=1).values).clamp(min=0)

    def slots_of(self, ranks: Tensor, most: int) -> Tensor:
        """Find the cache slots of `ranks`, `[B, S, K]`, which are all below `most`. A rank of -1 stays."""
        counts, device = self.counts.contiguous(), ranks.device
        every = torch.arange(most, device=device).repeat(len(counts), 1)
        slots = torch.searchsorted(counts, every, right=True) + counts[:, :1] - 1
        table = F.pad(slots.int(), (0, 1), value=-1)
        return table[torch.arange(len(counts), device=device)[:, None, None], ranks]

    def causal_pattern(self, slots: int) -> MaskPattern:
        """Describe the mask under which each query sees all of its document so far."""
        pattern = MaskPattern({"q_length": self.seen.shape[1], "kv_length": slots})
        steps = self.counts[:, -int(self.counts[0, 0]) :].diff(dim=1)
        pattern.causal, pattern.keys = True, steps.shape[1]
        if self.packed:
            pattern.starts = steps > 1
        elif not steps.all():
            pattern.key_mask = steps > 0
        return pattern
