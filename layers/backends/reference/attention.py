"""Window attention, a block of queries at a time, against only the keys in that block's reach."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layers.backends.attention_op import opaque_in_graphs
from layers.backends.calls import NOWHERE, Attention, Kept, Paging
from layers.backends.reference.pages import pieces
from layers.tracing import is_transformed, readable, without_autocast

_MOST_QUERIES = 128  # in one block
_MOST_SCORES = 2**24  # in one block: 64 MiB of float32
_CHUNK = 256  # keys that share one gradient tensor


class _Block(NamedTuple):
    sequence: int
    first_query: int
    queries: int
    first_key: int
    keys: int


class _Seen(NamedTuple):
    """The keys of a block, in pieces `[B, tokens, Nkv, D]`."""

    keys: Iterable[Tensor]
    values: Iterable[Tensor]
    positions: Tensor  # [B or 1, all tokens]; negative to hide a key
    kept: Kept | None


def attend(call: Attention) -> Tensor:
    paging = call.keys.paging
    # A traced loop over blocks would fix the length. A decode step needs none, and any backend takes it.
    if paging is not None and paging.totals is None and call.query.shape[1] == 1:
        return _attend_blocks(call) if readable(paging.lengths) else _decode_unread(call, paging)
    if torch.compiler.is_compiling() and (call.query.shape[1] > 1 or paging is not None):
        traced = call.needs_gradient() or call.dropout or torch.compiler.is_exporting()
        return _attend_blocks(call) if traced else _attend_op(call)
    return _attend_blocks(call)


def _blocks(call: Attention) -> Iterator[_Block]:
    batch, _, heads, _ = call.query.shape
    behind, ahead = call.reach()
    widest = min(call.keys_in_reach(), behind + ahead + _MOST_QUERIES)
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (batch * heads * widest)))
    for sequence, (begin, first_query, end) in enumerate(call.sequences()):
        for position in range(first_query, end, step):
            stop = min(end, position + step)
            first, last = max(begin, position - behind), min(end, stop + ahead)
            yield _Block(sequence, position, stop - position, first, last - first)


def _attend_blocks(call: Attention) -> Tensor:
    keys, paging = call.keys.cleaned(), call.keys.paging
    blocks = list(_blocks(call))
    sizes = [block.queries for block in blocks]

    def cut(query: Tensor) -> Sequence[Tensor]:
        return (query if paging is None else query.flatten(0, 1)[None]).split(sizes, dim=1)

    queries = cut(call.query)
    kept_queries = queries if call.kept_query is None else cut(call.kept_query)
    all_kept = keys.kept and keys.kept.in_order()

    # The gradient of a slice is as large as the whole tensor, which would make backward quadratic.
    # Splitting once avoids that, and recomputing each block keeps its scores out of memory.
    recompute = len(blocks) > 1 and call.needs_gradient()
    recompute = recompute and (torch.compiler.is_compiling() or not is_transformed())  # torch.func cannot
    chunk = _CHUNK if recompute else keys.key.shape[1]
    key_chunks, value_chunks = keys.key.split(chunk, dim=1), keys.value.split(chunk, dim=1)

    def attend_block(block: _Block, query: Tensor, kept_query: Tensor) -> Tensor:
        kept = all_kept
        if kept is not None and (paging is not None or call.bounds is not None):
            kept = Kept(*(tensor[block.sequence, None] for tensor in kept[:3]))
        positions = block.first_key + torch.arange(block.keys, device=query.device)[None]
        if paging is not None:
            seen = _seen_in_pages(call, paging, positions, block.sequence, kept)
        else:
            if keys.mask is not None:
                positions = positions.where(keys.mask.narrow(1, block.first_key, block.keys), -1)
            key, value = (_join(chunks, chunk, block) for chunks in (key_chunks, value_chunks))
            seen = _Seen([key], [value], positions, kept)
        own = block.first_query + torch.arange(block.queries, device=query.device)[None]
        return _weigh_values(call, query, kept_query, own, seen)

    outputs = [
        checkpoint(attend_block, *work, use_reentrant=False) if recompute else attend_block(*work)
        for work in zip(blocks, queries, kept_queries, strict=True)
    ]
    return torch.cat(outputs, dim=1).view(*call.query.shape[:3], -1)


_attend_op = opaque_in_graphs("attend_reference", _attend_blocks)


def _decode_unread(call: Attention, paging: Paging) -> Tensor:
    """One query a row, all rows at once, without a look at their lengths."""
    kept = call.keys.kept and call.keys.kept.in_order()
    seen = _seen_in_pages(call, paging, paging.last_positions(call.keys_in_reach()), None, kept)
    kept_query = call.query if call.kept_query is None else call.kept_query
    return _weigh_values(call, call.query, kept_query, paging.last_positions(1), seen)


def _join(chunks: Sequence[Tensor], size: int, block: _Block) -> Tensor:
    own = chunks[block.first_key // size : (block.first_key + block.keys - 1) // size + 1]
    joined = own[0] if len(own) == 1 else torch.cat(list(own), dim=1)
    return joined.narrow(1, block.first_key % size, block.keys)


def _seen_in_pages(
    call: Attention, paging: Paging, positions: Tensor, row: int | None, kept: Kept | None
) -> _Seen:
    key, value, mask = call.keys[:3]
    places, real = paging.locate(positions.clamp(min=0), row), positions >= 0
    wide = torch.promote_types(call.query.dtype, torch.float32)
    shown = positions if mask is None else positions.where(mask[places], -1)
    return _Seen(pieces(key, *places, real, wide), pieces(value, *places, real, wide), shown, kept)


def _weigh_values(
    call: Attention, query: Tensor, kept_query: Tensor, positions: Tensor, seen: _Seen
) -> Tensor:
    """One block, whose queries are at `positions`, `[B or 1, Sq]`."""
    batch, queries, heads, _ = query.shape
    kv_heads = call.keys.key.shape[2]
    folded = batch, kv_heads, heads // kv_heads * queries, -1
    wide = torch.promote_types(query.dtype, torch.float32)
    behind, ahead = call.reach()

    def score(query: Tensor, keys: Iterable[Tensor], visible: Tensor) -> Tensor:
        # The heads of a group become rows of one matrix, so they share their KV head without a copy.
        rows = (query.to(wide) * call.scale).transpose(1, 2).reshape(folded)
        parts = [rows @ key.to(wide).permute(0, 2, 3, 1) for key in keys]
        scores = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)).view(batch, heads, queries, -1)
        if call.softcap is not None:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        return scores.where(visible[:, None], -torch.inf)

    with without_autocast(query):
        distance = positions[:, :, None] - seen.positions[:, None]
        visible = (distance <= behind) & (distance >= -ahead) & (seen.positions[:, None] >= 0)
        logits, values = [score(query, seen.keys, visible)], [seen.values]
        if seen.kept is not None:
            distance = positions[:, :, None] - seen.kept.positions[:, None]
            visible = distance > behind
            if not call.causal:
                visible |= (distance < -ahead) & (seen.kept.positions[:, None] != NOWHERE)
            logits.append(score(kept_query, [seen.kept.key], visible))
            values.append([seen.kept.value.where(visible.any(dim=1)[:, :, None, None], 0)])
        # Without learned sinks, one at the lowest float takes all the weight of a query that sees no key.
        lowest = torch.finfo(wide).min
        sinks = logits[0].new_full((heads,), lowest) if call.sinks is None else call.sinks.to(wide)
        logits.append(sinks.clamp_min(lowest)[:, None, None].expand(batch, heads, queries, 1))
        weights = torch.cat(logits, dim=-1).softmax(dim=-1)
        if call.dropout:
            weights = F.dropout(weights, call.dropout)

        output, done = None, 0
        for part in values:
            for value in part:
                share = weights.view(folded).narrow(-1, done, value.shape[1]) @ value.to(wide).transpose(1, 2)
                output, done = share if output is None else output + share, done + value.shape[1]
    assert output is not None
    return output.view(batch, heads, queries, -1).transpose(1, 2).to(query.dtype)
