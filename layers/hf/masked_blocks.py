"""Where no kernel runs, a sparse call over few keys is cheaper as masked products, by blocks of queries.

The reference copies each query's keys, and a backward pass scatters into them. Here a block shares its keys.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from layers._support.torch_state import is_transformed, needs_gradient
from layers.backends.ops import SparseAttentionCall

_QUERIES = 128  # in one block
_KEYS_PER_CHOICE = 16  # beyond about so many, copying the chosen keys costs less than scoring all


def is_cheaper(keys: int, chosen: Tensor | None, *inputs: Tensor | None) -> bool:
    """Tell whether `attend` should take a choice, `[B, S, K]`, among so many `keys`."""
    has_kernel = all(x is None or x.is_cpu for x in inputs) and not needs_gradient(*inputs)
    return not has_kernel and (chosen is None or keys <= _KEYS_PER_CHOICE * chosen.shape[2])


def attend(call: SparseAttentionCall) -> Tensor:
    """Give the result of a call with sinks, keys without pages, and one key for each choice."""
    query, near, far = call.query, call.near, call.distant.keys
    recompute = needs_gradient(query, *near[:2], *far[:2], call.sinks) and not is_transformed()
    block = functools.partial(_attend_block, call)
    run = functools.partial(checkpoint, block, use_reentrant=False) if recompute else block
    parts = enumerate(query.split(_QUERIES, dim=1))
    return torch.cat([run(part, index * _QUERIES) for index, part in parts], dim=1)


def _attend_block(call: SparseAttentionCall, query: Tensor, first: int) -> Tensor:
    (batch, queries, heads, _), own = query.shape, slice(first, first + query.shape[1])
    parts = [_distant(call, own), *([_window(call, own)] if call.window else [])]
    key, value, seen = (x[0] if len(x) == 1 else torch.cat(x, dim=1) for x in zip(*parts, strict=True))
    groups, wide = key.shape[2], torch.promote_types(query.dtype, torch.float32)
    grouped = (query * call.scale).transpose(1, 2).reshape(batch, groups, -1, query.shape[3])
    logits = (grouped @ key.permute(0, 2, 3, 1)).view(batch, heads, queries, key.shape[1]).to(wide)
    assert call.sinks is not None
    sinks = call.sinks.to(wide).view(1, heads, 1, 1).expand(batch, -1, queries, -1)
    weights = torch.cat((logits.where(seen.mT[:, None], -torch.inf), sinks), dim=3).softmax(dim=3)[..., :-1]
    weights = F.dropout(weights, call.dropout).to(value.dtype).reshape(*grouped.shape[:3], key.shape[1])
    return (weights @ value.transpose(1, 2)).view(batch, heads, queries, value.shape[3]).transpose(1, 2)


def _distant(call: SparseAttentionCall, own: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distant keys and values that some queries reach, and who sees which, `[B, keys, S]`."""
    keys, counts = call.distant.keys, call.distant.counts[:, own, None]
    if call.chosen is None:
        end = int(counts.max())
        seen = torch.arange(end, device=counts.device) < counts
    else:
        chosen = call.chosen[:, own].long()
        chosen = chosen.where((chosen >= 0) & (chosen < counts), -1) + 1  # column 0 takes those that are none
        end = int(chosen.max())
        seen = chosen.new_zeros(*chosen.shape[:2], end + 1, dtype=torch.bool)
        seen = seen.scatter_(2, chosen, True)[..., 1:]
    return keys.key[:, :end], keys.value[:, :end], seen.mT


def _window(call: SparseAttentionCall, own: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Return the same for the window."""
    near, device = call.near, call.query.device
    first, end = (near.key.shape[1] - call.query.shape[1] + x for x in (own.start, own.stop))
    reach = slice(max(0, first + 1 - call.window), end)
    behind = torch.arange(first, end, device=device) - torch.arange(reach.start, end, device=device)[:, None]
    seen = ((behind >= 0) & (behind < call.window)).expand(len(near.key), -1, -1)
    seen = seen if near.mask is None else seen & near.mask[:, reach, None]
    return near.key[:, reach], near.value[:, reach], seen
