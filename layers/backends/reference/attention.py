"""Window attention, a block of queries at a time, against only the keys in that block's reach."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layers.backends.attention_op import opaque_in_graphs
from layers.backends.calls import Attention, Kept, Store
from layers.tracing import is_transformed, without_autocast

_MOST_QUERIES = 128  # in one block
_MOST_SCORES = 2**24  # in one block: 64 MiB of float32
_CHUNK = 256  # keys that share one gradient tensor


class _Block(NamedTuple):
    sequence: int
    first_position: int | Tensor
    queries: int
    first_slot: int
    slots: int


def _blocks(call: Attention) -> Iterator[_Block]:
    batch, queries, heads, _ = call.query.shape
    slots = call.keys.key.shape[1]
    behind, ahead = call.reach()
    widest = min(slots, behind + ahead + _MOST_QUERIES)
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (batch * heads * widest)))
    if call.ordered_slots() is None:
        # A ring is no longer than the window and its rollback, so all of it is in reach.
        for done in range(0, queries, step):
            yield _Block(0, call.keys.length - queries + done, min(step, queries - done), 0, slots)
        return
    for sequence, (begin, first_query, end) in enumerate(call.sequences()):
        for position in range(first_query, end, step):
            stop = min(end, position + step)
            first, last = max(begin, position - behind), min(end, stop + ahead)
            yield _Block(sequence, position, stop - position, first % slots, last - first)


def attend(call: Attention) -> Tensor:
    # A traced loop over blocks would fix the length. A decode step has one block, and any backend takes it.
    if torch.compiler.is_compiling() and call.query.shape[1] > 1:
        traced = call.needs_gradient() or call.dropout or torch.compiler.is_exporting()
        return _attend_blocks(call) if traced else _attend_op(call)
    return _attend_blocks(call)


def _attend_blocks(call: Attention) -> Tensor:
    keys = call.keys.cleaned()
    key_positions = keys.slot_positions()
    blocks = list(_blocks(call))
    sizes = [block.queries for block in blocks]
    queries = call.query.split(sizes, dim=1)
    kept_queries = queries if call.kept_query is None else call.kept_query.split(sizes, dim=1)

    # The gradient of a slice is as large as the whole tensor, which would make backward quadratic.
    # Splitting once avoids that, and recomputing each block keeps its scores out of memory.
    recompute = len(blocks) > 1 and call.needs_gradient()
    recompute = recompute and (torch.compiler.is_compiling() or not is_transformed())  # torch.func cannot
    chunk = _CHUNK if recompute else keys.key.shape[1]
    key_chunks, value_chunks = keys.key.split(chunk, dim=1), keys.value.split(chunk, dim=1)

    def attend_block(block: _Block, query: Tensor, kept_query: Tensor) -> Tensor:
        key, value = (_join(chunks, chunk, block) for chunks in (key_chunks, value_chunks))
        kept = keys.kept
        if kept is not None and call.bounds is not None:
            kept = Kept(*(tensor[block.sequence, None] for tensor in kept))
        positions = block.first_position + torch.arange(block.queries, device=query.device)
        seen = key_positions.narrow(1, block.first_slot, block.slots)
        with without_autocast(query):
            return _weigh_values(call, query, kept_query, positions, key, value, seen, kept)

    outputs = [
        checkpoint(attend_block, *work, use_reentrant=False) if recompute else attend_block(*work)
        for work in zip(blocks, queries, kept_queries, strict=True)
    ]
    return torch.cat(outputs, dim=1)


_attend_op = opaque_in_graphs("attend_reference", _attend_blocks)


def _join(chunks: Sequence[Tensor], size: int, block: _Block) -> Tensor:
    pieces = chunks[block.first_slot // size : (block.first_slot + block.slots - 1) // size + 1]
    joined = pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim=1)
    return joined.narrow(1, block.first_slot % size, block.slots)


def _weigh_values(
    call: Attention,
    query: Tensor,
    kept_query: Tensor,
    positions: Tensor,
    key: Tensor,
    value: Tensor,
    key_positions: Tensor,
    kept: Kept | None,
) -> Tensor:
    """One block. `positions` is `[Sq]`, and `key_positions` is `[B or 1, Sk]`, negative to hide a key."""
    batch, queries, heads, _ = query.shape
    kv_heads, group = key.shape[2], heads // key.shape[2]
    wide = torch.promote_types(query.dtype, torch.float32)
    behind, ahead = call.reach()

    def score(query: Tensor, key: Tensor, key_positions: Tensor, outside: bool) -> Tensor:
        # The heads of a group become rows of one matrix, so they share their KV head without a copy.
        rows = (query.to(wide) * call.scale).transpose(1, 2).reshape(batch, kv_heads, group * queries, -1)
        scores = (rows @ key.to(wide).permute(0, 2, 3, 1)).view(batch, heads, queries, -1)
        if call.softcap is not None:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        distance = positions[:, None] - key_positions[:, None, None]
        visible = (distance <= behind) & (distance >= -ahead)
        if outside:
            visible = distance > behind if call.causal else ~visible
        return scores.where(visible & (key_positions[:, None, None] >= 0), -torch.inf)

    logits, values = [score(query, key, key_positions, False)], [value]
    if kept is not None:
        logits.append(score(kept_query, kept.key, kept.positions, True))
        values.append(kept.value)
    # Without learned sinks, one at the lowest float takes all the weight of a query that sees no key.
    lowest = torch.finfo(wide).min
    sinks = (
        logits[0].new_full((heads,), lowest) if call.sinks is None else call.sinks.to(wide).clamp_min(lowest)
    )
    logits.append(sinks[:, None, None].expand(batch, heads, queries, 1))
    weights = torch.cat(logits, dim=-1).softmax(dim=-1)
    if call.dropout:
        weights = F.dropout(weights, call.dropout)

    parts = weights.view(batch, kv_heads, group * queries, -1).split([x.shape[-1] for x in logits], dim=-1)
    products = [part @ value.to(wide).transpose(1, 2) for part, value in zip(parts[:-1], values, strict=True)]
    output = products[0] if kept is None else products[0] + products[1]
    return output.view(batch, heads, queries, -1).transpose(1, 2).to(query.dtype)


def store(call: Store) -> None:
    tokens = torch.arange(call.key.shape[1], device=call.key.device)
    slots = (call.start + tokens) % call.key_ring.shape[1]
    call.key_ring[:, slots] = call.key
    if call.value is not None:
        call.value_ring[:, slots] = call.value
