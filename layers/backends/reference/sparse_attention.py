"""Sparse attention chooses keys and attends to them, a block of queries at a time."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layers._support.torch_state import is_transformed, needs_gradient, without_autocast
from layers.backends.ops import Distant, IndexerCall, Keys, Places, SparseAttentionCall, SplitLatents

_MOST_SCORING = 128  # queries in one block that scores all keys
# In one block that copies its chosen keys. Many smaller blocks fragment the heap until it holds all of them.
_MOST_COPYING = 1024
_MOST_VALUES = 2**24  # in one tensor of a block: 64 MiB of float32


def _block_size(values_per_query: int, most: int) -> int:
    return max(1, min(most, _MOST_VALUES // values_per_query))


def _places(keys: Keys, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    return (rows, positions) if keys.paging is None else keys.paging.locate(positions, rows)


def select(call: IndexerCall) -> Tensor:
    query, distant = call.query, call.distant
    weights = torch.ones_like(query[..., 0]) if call.weights is None else call.weights
    paging = distant.keys.paging
    if paging is None or paging.table.shape[0] == query.shape[0]:
        return _select_batched(query, weights, distant, call.budget)
    sizes = distant.rows[0].unique_consecutive(return_counts=True)[1].tolist()
    packed = zip(
        *(x.split(sizes, dim=1) for x in (query, weights, distant.rows, distant.counts)), strict=True
    )
    return torch.cat(
        [_select_batched(q, w, Distant(distant.keys, *own), call.budget) for q, w, *own in packed], 1
    )


def _select_batched(query: Tensor, weights: Tensor, distant: Distant, budget: int) -> Tensor:
    """Choose keys for a batch in which each row is one sequence."""
    batch, _, heads, _ = query.shape
    most, wide = distant.most(), torch.promote_types(query.dtype, torch.float32)
    indices = torch.arange(most, device=query.device)
    keys = distant.keys.key[:, :, 0][_places(distant.keys, distant.rows[:, :1], indices[None])].to(wide)
    size, chosen = _block_size(batch * heads * most, _MOST_SCORING), []
    with without_autocast(query):
        parts = (x.split(size, dim=1) for x in (query, weights, distant.counts[..., None]))
        for queries, head_weights, counts in zip(*parts, strict=True):
            scores = (queries.to(wide).flatten(1, 2) @ keys.mT).relu().unflatten(1, (-1, heads))
            scores = (head_weights.to(wide)[:, :, None] @ scores)[:, :, 0]
            best = _best(scores.where(indices < counts, -torch.inf), min(budget, most))
            chosen.append(best.where(best < counts, -1).int())
    return F.pad(torch.cat(chosen, dim=1), (0, budget - min(budget, most)), value=-1)


def _best(scores: Tensor, count: int) -> Tensor:
    """The ReLU makes ties common. The earliest key wins them, however the tokens are split into calls."""
    last = scores.topk(count).values[..., -1:]
    earliness = torch.arange(scores.shape[-1], 0, -1, dtype=torch.int32, device=scores.device)
    return earliness.where(scores == last, (scores > last).int() * (scores.shape[-1] + 1)).topk(count).indices


def indexer_scores(call: IndexerCall, chosen: Tensor) -> Tensor:
    """Return the scores of the `chosen` keys, `[B, S, K]`, with gradients."""
    query, keys = call.query, call.distant.keys
    weights = torch.ones_like(query[..., 0]) if call.weights is None else call.weights
    wide = torch.promote_types(query.dtype, torch.float32)

    def score(query: Tensor, weights: Tensor, rows: Tensor, chosen: Tensor) -> Tensor:
        own = keys.key[:, :, 0][_places(keys, rows[..., None], chosen.long().clamp(min=0))].to(wide)
        return (weights.to(wide)[:, :, None] @ (query.to(wide) @ own.mT).relu())[:, :, 0]

    size = _block_size(len(query) * chosen.shape[2] * max(query.shape[2:]), _MOST_COPYING)
    trains = needs_gradient(query, weights, keys.key)
    return _by_blocks(score, size, trains, query, weights, call.distant.rows, chosen)


def attend(call: SparseAttentionCall) -> Tensor:
    return _for_each_query(_attend_block, call)


def weights_of_chosen(call: SparseAttentionCall) -> Tensor:
    """Return the attention weight of each chosen key, summed over the heads, `[B, S, K * run]`."""
    return _for_each_query(lambda *block: _weigh(*block)[0][0].sum(dim=(2, 3)), call._replace(dropout=0.0))


def _for_each_query(function: Callable[..., Tensor], call: SparseAttentionCall) -> Tensor:
    query, near, distant = call.query, call.near, call.distant
    batch, tokens, heads, size = query.shape
    if near.paging is None:
        length = near.key.shape[1]
        own = torch.arange(length - tokens, length, device=query.device).expand(batch, -1)
    else:
        own = Places.of(near.paging, tokens).positions
    if call.chosen is None:
        chosen = torch.arange(distant.most(), device=query.device).expand(batch, tokens, -1)
    else:
        chosen = call.chosen

    keys_each = call.window + chosen.shape[2] * call.run
    most = _MOST_SCORING if call.chosen is None else _MOST_COPYING
    step = _block_size(batch * keys_each * max(heads, near.key.shape[2] * size), most)
    trains = needs_gradient(query, *near[:2], *distant.keys[:2], call.sinks)
    return _by_blocks(partial(function, call), step, trains, query, own, distant.rows, distant.counts, chosen)


def _by_blocks(function: Callable[..., Tensor], size: int, trains: bool, *tensors: Tensor) -> Tensor:
    """Apply `function` to `size` queries at a time, and join its results."""
    # Recomputing a block keeps its copies of the keys out of memory.
    recompute = trains and tensors[0].shape[1] > size
    recompute = recompute and (torch.compiler.is_compiling() or not is_transformed())

    def run(*block: Tensor) -> Tensor:
        with without_autocast(block[0]):
            return function(*block)

    blocks = zip(*(x.split(size, dim=1) for x in tensors), strict=True)
    outputs = [checkpoint(run, *block, use_reentrant=False) if recompute else run(*block) for block in blocks]
    return torch.cat(outputs, dim=1)


def _gather(keys: Keys, rows: Tensor, positions: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gather each query's keys and values, `[B, S, K, Nkv, D]`, with zeros where it does not see them."""
    places = _places(keys, rows[..., None], positions.where(seen, 0))
    seen = seen if keys.mask is None else seen & keys.mask[places]
    key, value = (x[places].where(seen[..., None, None], 0) for x in keys[:2])
    return torch.cat((value, key), dim=-1) if isinstance(keys, SplitLatents) else key, value, seen


def _weigh(
    call: SparseAttentionCall, query: Tensor, own: Tensor, rows: Tensor, counts: Tensor, chosen: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Return the weights and the values of the chosen keys, and then those of any window."""
    device, wide = query.device, torch.promote_types(query.dtype, torch.float32)
    indices = (chosen.long()[..., None] * call.run + torch.arange(call.run, device=device)).flatten(2)
    parts = [_gather(call.distant.keys, rows, indices, (indices >= 0) & (indices < counts[..., None]))]
    if call.window:
        positions = own[..., None] - torch.arange(call.window, device=device)
        parts.append(_gather(call.near, rows, positions, positions >= 0))

    grouped = (query.to(wide) * call.scale).unflatten(2, (call.near.key.shape[2], -1))
    logits = [
        (grouped @ key.to(wide).permute(0, 1, 3, 4, 2)).where(seen[:, :, None, None], -torch.inf)
        for key, _, seen in parts
    ]
    if call.sinks is not None:
        logits.append(call.sinks.to(wide).view(*grouped.shape[2:4], 1).expand(*grouped.shape[:4], 1))
    weights = F.dropout(torch.cat(logits, dim=-1).softmax(dim=-1), call.dropout)
    shares = weights.split([x.shape[-1] for x in logits], dim=-1)
    return [(share, value) for share, (_, value, _) in zip(shares, parts, strict=False)]


def _attend_block(call: SparseAttentionCall, query: Tensor, *places: Tensor) -> Tensor:
    outputs = [share @ value.to(share.dtype).transpose(2, 3) for share, value in _weigh(call, query, *places)]
    return sum(outputs[1:], outputs[0]).flatten(2, 3).to(query.dtype)
