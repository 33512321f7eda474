"""The lengths and indices of a flash-attn cache are checked here, before anything reads or writes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from layers.backends.ops import NOWHERE, AttentionCall, Paging
from layers.cache.paged_kv import check_indices, check_table


class Rows(NamedTuple):
    """Describes the B rows of a cache, as the caller gave them."""

    table: Tensor  # the block table, or else `[B]`, the cache's rows, each of which is one page
    lengths: Tensor  # [B], before the call
    leftpad: Tensor | None = None
    cu_seqlens_q: Tensor | None = None  # already checked
    added: int = 0  # tokens that the call writes to each row
    most_for_rotary: int = NOWHERE  # the greatest length from which the rotary tables reach far enough


def over_pages(call: AttentionCall, rows: Rows) -> AttentionCall:
    """Return the call with its keys read as the pages of these rows."""
    pages, queries, device = call.keys.key, call.query.shape[1], call.query.device
    if rows.cu_seqlens_q is not None:
        check_indices("block_table", rows.table, 2, rows.lengths.shape[0])
    compiling = torch.compiler.is_compiling()
    sizes = queries, pages.shape[0], pages.shape[1], call.window
    table, lengths = (_checked_op if compiling else _checked)(*rows, *sizes)

    # A device's operators take only rows that begin at 0 and have a key for each query.
    if rows.leftpad is not None:
        plain = False
    elif compiling:
        plain = rows.added >= queries
    else:
        counts = queries if rows.cu_seqlens_q is None else rows.cu_seqlens_q.diff()
        plain = bool((lengths >= counts).all())
    first_keys = None
    if not plain:
        first_keys = torch.zeros_like(lengths) if rows.leftpad is None else rows.leftpad
        first_keys = first_keys.to(device, torch.long).contiguous()
    cu_seqlens = None if rows.cu_seqlens_q is None else rows.cu_seqlens_q.to(device)
    on_host = None if compiling or pages.is_cpu else (lengths, rows.cu_seqlens_q)
    paging = Paging(table.to(device), pages.shape[1], lengths.to(device), cu_seqlens, on_host)
    return call._replace(keys=call.keys._replace(paging=paging), first_keys=first_keys)


def _checked(
    table: Tensor, lengths: Tensor, leftpad: Tensor | None, cu_seqlens_q: Tensor | None, added: int,
    most_for_rotary: int, queries: int, pages: int, page_size: int, window: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Return the int32 table and the int64 lengths after the call, on the host.

    In a graph, nothing that needs them can run before the check.
    """
    table, before = table.cpu(), lengths.tolist()
    if table.dim() == 1:
        for row, index in enumerate(table.tolist()):
            if not 0 <= index < pages:
                raise ValueError(f"cache_batch_idx[{row}] must be a row from 0 to {pages - 1}, got {index}")
        table = table[:, None]
    begins = [0] * len(before) if leftpad is None else leftpad.tolist()
    counts = [queries] * len(before) if cu_seqlens_q is None else cu_seqlens_q.diff().tolist()
    name = "cache_seqlens" if cu_seqlens_q is None else "cu_seqlens_k.diff()"
    slots, reached = table.shape[1] * page_size, []
    for row, (begin, length, count) in enumerate(zip(begins, before, counts, strict=True)):
        if not 0 <= length <= slots - added:
            raise ValueError(
                f"{name}[{row}] must be at least 0, and with the {added} new tokens at most the {slots} "
                f"that a row of the cache holds, got {length}"
            )
        if length > most_for_rotary:
            raise ValueError(
                f"{name}[{row}] must be at most {most_for_rotary} for rotary_cos to reach the last "
                f"position, got {length}"
            )
        if not 0 <= begin <= length:
            raise ValueError(f"cache_leftpad[{row}] must be from 0 to the row's length {length}, got {begin}")
        end = length + added
        first = begin if window is None else min(length, max(begin, end - count - window + 1))
        reached.append((first // page_size, -(-end // page_size)) if first < end else (0, 0))
    check_table(table, reached, pages)
    # An operator that attends to all rows at once looks up entries out of reach too, and then hides them.
    table = table.clamp(0, pages - 1).to(torch.int32).contiguous()
    return table, torch.tensor([length + added for length in before], dtype=torch.long, device="cpu")


_checked_op = torch.library.custom_op("ropewalk::checked_cache_rows", _checked, mutates_args=())


@_checked_op.register_fake
def _(table: Tensor, lengths: Tensor, *others: object) -> tuple[Tensor, Tensor]:
    shape = table.shape if table.dim() == 2 else (table.shape[0], 1)
    return (
        table.new_empty(shape, dtype=torch.int32, device="cpu"),
        lengths.new_empty(lengths.shape, dtype=torch.long, device="cpu"),
    )
