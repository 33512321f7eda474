"""Window attention takes a block of queries at a time, against only the keys that the block can see."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from layers._support.torch_state import (
    PLAIN_TYPES,
    is_exporting,
    is_fixed,
    raw_memory_refusal,
    readable,
    with_gradients,
    without_autocast,
)
from layers.backends.custom_ops.attention import Passes, opaque_in_graphs, with_autograd
from layers.backends.ops import AttentionCall, Kept, Keys, Paging
from layers.backends.reference import exported
from layers.backends.reference.pages import pieces
from layers.backends.reference.softmax import Seen, alibi, in_window, seen_kept, weigh_values

_MOST_QUERIES = 128  # in one block
_MOST_SCORES = 2**24  # in one block: 64 MiB of float32


class _Block(NamedTuple):
    sequence: int
    first_query: int  # a position, like the first key
    queries: int
    first_key: int
    keys: int
    offset: int  # of the first query among the call's

    def rows_of(self, tensor: Tensor) -> Tensor:
        return tensor.narrow(1, self.offset, self.queries)


def attend(call: AttentionCall) -> Tensor:
    call = call._replace(keys=call.keys.joined())
    query, paging = call.query, call.keys.paging
    # A traced loop over blocks would fix the length. A decode step needs none, and any backend takes it.
    if paging is not None and paging.cu_seqlens is None and query.shape[1] == 1:
        return attend_blocks(call) if readable(paging.lengths) else _decode_unread(call, paging)
    if is_exporting():
        fixed = call.cu_seqlens_k is None and is_fixed(*query.shape[:2], call.keys.key.shape[1])
        return attend_blocks(call) if fixed or paging is not None else exported.attend(call)
    if call.needs_gradient() or call.dropout:
        plain = type(query) in PLAIN_TYPES and not query.is_meta and raw_memory_refusal() is None
        return _train(call) if plain and paging is None else attend_blocks(call)
    one_block = query.shape[1] == 1 and paging is None and call.cu_seqlens_k is None
    return attend_blocks(call) if one_block else _infer(call)


def _blocks(call: AttentionCall) -> Iterator[_Block]:
    batch, _, heads, _ = call.query.shape
    (behind, ahead), offset = call.reach(), 0
    for sequence, (begin, first_query, end) in enumerate(call.sequences()):
        widest = max(1, min(end - max(begin, first_query - behind), behind + ahead + _MOST_QUERIES))
        step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (batch * heads * widest)))
        for position in range(first_query, end, step):
            stop = min(end, position + step)
            first = max(begin, position - behind)
            last = max(first, min(end, stop + ahead))
            yield _Block(sequence, position, stop - position, first, last - first, offset)
            offset += stop - position


def _cut(call: AttentionCall, block: _Block) -> AttentionCall:
    """Return views of what a block reads. Paged queries are in one batch row, and their pages stay whole."""
    key, value, mask, paging, kept = call.keys
    slopes = call.alibi_slopes
    if paging is not None or call.cu_seqlens_k is not None:
        kept = kept and Kept(*(tensor[block.sequence, None] for tensor in kept[:3]))
        slopes = slopes if slopes is None or slopes.dim() == 1 else slopes[block.sequence]
    if paging is None:
        key, value = key.narrow(1, block.first_key, block.keys), value.narrow(1, block.first_key, block.keys)
        mask = None if mask is None else mask.narrow(1, block.first_key, block.keys)
    kept_query = None if call.kept_query is None else block.rows_of(call.kept_query)
    keys = Keys(key, value, mask, paging, kept)
    return call._replace(
        query=block.rows_of(call.query), keys=keys, kept_query=kept_query, alibi_slopes=slopes
    )


def _attend_block(cut: AttentionCall, block: _Block, generator: Generator | None) -> Tensor:
    keys, device = cut.keys.cleaned(), cut.query.device
    query_positions = block.first_query + torch.arange(block.queries, device=device)[None]
    positions = block.first_key + torch.arange(block.keys, device=device)[None]
    if block.keys == 0 and keys.paging is None:
        # `torch_npu` cannot differentiate an empty product, so the block gets one hidden key.
        key, value = (F.pad(x, (0, 0, 0, 0, 0, 1)) for x in keys[:2])
        keys, positions = keys._replace(key=key, value=value, mask=None), positions.new_full((1, 1), -1)
    if keys.paging is not None:
        seen = _seen_in_pages(cut, keys.paging, query_positions, positions, block.sequence)
    else:
        shown = positions if keys.mask is None else positions.where(keys.mask, -1)
        visible, bias = in_window(cut, query_positions, shown), alibi(cut, query_positions, positions)
        seen = Seen(cut.query, [keys.key], [keys.value], visible, bias)
    return weigh_values(
        cut, [seen] if keys.kept is None else [seen, seen_kept(cut, keys.kept, query_positions)], generator
    )


def _block_outputs(call: AttentionCall, generator: Generator | None) -> Iterator[Tensor]:
    """Yield each block's output in token order. Paged rows come as one batch row."""
    blocks = list(_blocks(call))
    call = call._replace(keys=call.keys._replace(kept=call.keys.kept and call.keys.kept.in_order()))
    if call.keys.paging is not None:
        kept_query = None if call.kept_query is None else call.kept_query.flatten(0, 1)[None]
        call = call._replace(query=call.query.flatten(0, 1)[None], kept_query=kept_query)
    for block in blocks:
        yield _attend_block(_cut(call, block), block, generator)


def attend_blocks(call: AttentionCall, generator: Generator | None = None) -> Tensor:
    """Attend with PyTorch's own operators, which anything can trace or differentiate."""
    return torch.cat(list(_block_outputs(call, generator)), dim=1).view(*call.query.shape[:3], -1)


def _forward(call: AttentionCall, generator: Generator | None) -> list[Tensor]:
    output, done = call.new_result(), 0
    for part in _block_outputs(call, generator):
        output.view(len(part), -1, *part.shape[2:]).narrow(1, done, part.shape[1]).copy_(part)
        done += part.shape[1]
    return [output]


def _backward(
    call: AttentionCall,
    generator: Generator | None,
    gradient: Tensor,
    saved: list[Tensor],
    sums: AttentionCall,
) -> None:
    """Recompute a block at a time. Autograd alone would keep every score, and pad each slice's gradient."""
    wide = sums.query.dtype
    for block in _blocks(call):
        cut = _cut(call, block)
        with with_gradients(), without_autocast(gradient):
            leaves = [x if x is None else x.detach().to(wide).requires_grad_() for x in cut.operands()]
            output = _attend_block(cut.with_operands(leaves), block, generator)
            given = [leaf for leaf in leaves if leaf is not None]
            # Without a window, `kept_query` scores nothing.
            own = block.rows_of(gradient).to(wide)
            gradients = iter(torch.autograd.grad(output, given, own, materialize_grads=True))
        for total in _cut(sums, block).operands():
            if total is not None:
                total.add_(next(gradients))


_infer = opaque_in_graphs("attend_reference", attend_blocks)
_train = with_autograd("train_attention_reference", Passes(_forward, _backward, lambda _: [], attend_blocks))


def _decode_unread(call: AttentionCall, paging: Paging) -> Tensor:
    """Attend one query per row, for all rows at once, without reading their lengths."""
    query_positions, kept = paging.last_positions(1), call.keys.kept
    positions = paging.last_positions(call.keys_in_reach())
    if call.first_keys is not None:
        positions = positions.where(positions >= call.first_keys[:, None], -1)
    seen = _seen_in_pages(call, paging, query_positions, positions, None)
    return weigh_values(
        call, [seen] if kept is None else [seen, seen_kept(call, kept.in_order(), query_positions)]
    )


def _seen_in_pages(
    call: AttentionCall, paging: Paging, query_positions: Tensor, positions: Tensor, row: int | None
) -> Seen:
    key, value, mask = call.keys[:3]
    places, real = paging.locate(positions.clamp(min=0), row), positions >= 0
    wide = torch.promote_types(call.query.dtype, torch.float32)
    visible = in_window(
        call, query_positions, positions if mask is None else positions.where(mask[places], -1)
    )
    keys, values = pieces(key, *places, real, wide), pieces(value, *places, real, wide)
    return Seen(call.query, keys, values, visible, alibi(call, query_positions, positions))
