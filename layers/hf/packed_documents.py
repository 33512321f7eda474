"""These functions find where the packed documents and the chunks of a call begin."""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support import checks
from layers._support.cu_seqlens import read_lengths
from layers.hf.mask import MaskPattern, changes

Lengths = tuple[Tensor | None, Tensor | None, Tensor | None]  # cu_seq_lens_q, cu_seq_lens_k and seq_idx


def given_lengths(arguments: dict[str, Any]) -> Lengths | None:
    """Return what a padding-free collator has added to the call."""
    seq_idx = arguments.get("seq_idx")
    if seq_idx is not None and torch.compiler.is_compiling():
        return None, None, seq_idx  # the same layout, in a shape that does not depend on it
    cu_seqlens = arguments.get("cu_seq_lens_q")
    return (
        None
        if cu_seqlens is None and seq_idx is None
        else (cu_seqlens, arguments.get("cu_seq_lens_k"), seq_idx)
    )


def given_starts(lengths: Lengths, query: Tensor, keys: int) -> Tensor:
    """Mark each document's first token in `[B, S]`. `query` is `[B, N, S, D]`."""
    (cu_seqlens, cu_seqlens_k, seq_idx), (batch, _, queries, _) = lengths, query.shape
    if keys != queries:
        raise ValueError(
            f"packed lengths cannot continue a cache: expected one key per query, got {keys} for {queries}"
        )
    starts = torch.zeros(batch * queries + 1, dtype=torch.bool, device=query.device)
    if cu_seqlens is not None:
        _check_cu_seqlens(cu_seqlens, cu_seqlens_k, batch * queries)
        starts = starts.index_fill(0, cu_seqlens.to(query.device, torch.long), True)
    starts = starts[:-1].view(batch, queries)
    if seq_idx is not None:
        checks.integer_tensor("seq_idx", seq_idx)
        if seq_idx.shape != starts.shape:
            raise ValueError(f"seq_idx must have shape {list(starts.shape)}, got {list(seq_idx.shape)}")
        starts = starts | changes(seq_idx.to(query.device))
    return starts


def _check_cu_seqlens(cu_seqlens: Tensor, cu_seqlens_k: Tensor | None, tokens: int) -> None:
    checks.integer_tensor("cu_seq_lens_q", cu_seqlens)
    if torch.compiler.is_compiling():
        return
    ends = [0, *accumulate(read_lengths(cu_seqlens, tokens, "tokens", "cu_seq_lens_q"))]
    if cu_seqlens_k is not None and cu_seqlens_k is not cu_seqlens and cu_seqlens_k.tolist() != ends:
        raise ValueError(f"cu_seq_lens_k must equal cu_seq_lens_q, {ends}, got {cu_seqlens_k.tolist()}")


def all_starts(pattern: MaskPattern, given: Tensor | None) -> Any:
    """Mark each key in `[B, keys]` that sees none before it. A document's chunks begin with it."""
    starts, offsets = pattern.starts, pattern.chunk_offsets
    if given is not None:
        starts = given if starts is None else given | starts.to(given.device)
    if pattern.chunk_size is None or offsets is None:
        return starts
    if given is not None:
        offsets = offsets.to(given.device)
        offsets = offsets - offsets.expand_as(given).gather(1, _latest(given)).clamp(min=0)
    chunks = offsets % pattern.chunk_size == 0
    return chunks if starts is None else starts | chunks


def _latest(starts: Tensor) -> Tensor:
    """Return for each token the index of the last start up to it."""
    return (torch.arange(starts.shape[1], device=starts.device) * starts).cummax(dim=1).values


def offsets_in_documents(starts: Tensor) -> Tensor:
    """Return each token's distance from the last start up to it, `[B, S]`."""
    return torch.arange(starts.shape[1], device=starts.device) - _latest(starts)


def to_cu_seqlens(starts: Tensor) -> Tensor:
    """Return `cu_seqlens` for the rows of `starts` laid end to end."""
    flags = F.pad(F.pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True)
    if not torch.compiler.is_compiling():
        return flags.nonzero()[:, 0]
    # Empty sequences fill it to one size for every layout.
    return torch.arange(flags.shape[0], device=flags.device).where(flags, starts.numel()).sort().values


def same_document(starts: Tensor, slots: int) -> Tensor:
    """Build the dense mask, `[B, 1, S, slots]`. Slots past S are a static cache's unused ones."""
    seq_idx = starts.cumsum(dim=1)
    return seq_idx[:, None, :, None] == F.pad(seq_idx, (0, slots - starts.shape[1]), value=-1)[:, None, None]
