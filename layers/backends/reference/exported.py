"""An exported program attends to all blocks at once, since a loop would fix the length.

Each block of queries gathers the keys in its reach, so with a window the memory is linear in the length.
"""

import torch
from torch import Tensor

from layers._support.torch_state import capped, never_exceeds
from layers.backends.ops import NOWHERE, AttentionCall, Kept
from layers.backends.reference.softmax import Seen, alibi, in_window, seen_kept, weigh_values

_BLOCK = 64  # queries


def attend(call: AttentionCall) -> Tensor:
    """Attend over keys that are not paged."""
    call = call._replace(keys=call.keys.cleaned())
    (batch, queries), length, device = call.query.shape[:2], call.keys.key.shape[1], call.query.device
    # Queries that are packed on their own lie at no fixed distance from their keys.
    window = call.window if call.cu_seqlens_q is None else None
    if window is None or (call.keys.kept is None and never_exceeds(length, window)):
        query_ids = torch.arange(queries, device=device)[None]
        tokens = torch.arange(length, device=device)[None]
        return _attend_rows(_ungrouped(call), query_ids, tokens)
    behind, ahead = call.reach()
    # In pairs, there is never just one block, which a tracer would treat as a case of its own.
    blocks = 2 * ((queries + 2 * _BLOCK - 1) // (2 * _BLOCK))
    starts = torch.arange(blocks, device=device)[:, None] * _BLOCK
    query_ids = (starts + torch.arange(_BLOCK, device=device)).clamp(max=queries - 1)
    span = capped(min(_BLOCK + behind + ahead, NOWHERE), length)
    tokens = (starts + (length - queries) - behind).clamp(min=0) + torch.arange(span, device=device)
    output = _attend_rows(call, query_ids, tokens)
    output = output.reshape(batch, blocks * _BLOCK, *output.shape[2:])
    return output.index_select(1, torch.arange(queries, device=device))


def _ungrouped(call: AttentionCall) -> AttentionCall:
    """Repeat the KV heads, since an export cannot fold heads into a dynamic number of rows."""
    keys, heads = call.keys, call.query.shape[2]
    shared = torch.arange(heads, device=keys.key.device) // (heads // keys.key.shape[2])
    return call._replace(keys=keys._replace(key=keys.key[:, :, shared], value=keys.value[:, :, shared]))


def _attend_rows(call: AttentionCall, query_ids: Tensor, tokens: Tensor) -> Tensor:
    """Attend blocks whose queries are the rows of `query_ids`. Their keys, `tokens`, may pass the end."""
    key, value, mask, _, kept = call.keys
    (batch, queries), length, blocks = call.query.shape[:2], key.shape[1], query_ids.shape[0]
    own, inside = query_ids + (length - queries), tokens.clamp(max=length - 1)

    if call.cu_seqlens_k is not None:
        cu_seqlens_k = call.cu_seqlens_k.to(key.device)
        sequences = _sequence_ids(cu_seqlens_k, length)
        if call.cu_seqlens_q is None:
            own_sequences = sequences[own]
        else:
            cu_seqlens_q = call.cu_seqlens_q.to(key.device)
            own_sequences = _sequence_ids(cu_seqlens_q, queries)[query_ids]
            own = query_ids + (cu_seqlens_k - cu_seqlens_q)[own_sequences + 1]
    if (slopes := call.alibi_slopes) is not None and slopes.dim() == 2:
        by_block = call.cu_seqlens_k is None
        slopes = slopes[:, None].expand(-1, blocks, -1).flatten(0, 1) if by_block else slopes[own_sequences]

    def gather(tensor: Tensor, indices: Tensor) -> Tensor:
        return tensor[:, indices].flatten(0, 1)

    kept_query = None if call.kept_query is None else gather(call.kept_query, query_ids)
    call = call._replace(query=gather(call.query, query_ids), kept_query=kept_query, alibi_slopes=slopes)
    visible = in_window(call, own, tokens) & (tokens < length)[:, None]
    if call.cu_seqlens_k is not None:
        visible = visible & (own_sequences[:, :, None] == sequences[inside][:, None])
    visible = visible.repeat(batch, 1, 1)
    if mask is not None:
        visible = visible & gather(mask, inside)[:, None]
    bias = None if slopes is None else alibi(call, own.repeat(batch, 1), tokens.repeat(batch, 1))
    parts = [Seen(call.query, [gather(key, inside)], [gather(value, inside)], visible, bias)]

    if kept is not None and call.cu_seqlens_k is None:
        rows = torch.arange(batch, device=key.device)[:, None].expand(batch, blocks).flatten()
        parts.append(seen_kept(call, Kept(*(x[rows] for x in kept.in_order()[:3])), own.repeat(batch, 1)))
    elif kept is not None:
        # The queries of a block may be of many sequences, so each brings its own keep_first tokens.
        seen = seen_kept(call, Kept(*(x[own_sequences].flatten(1, 2) for x in kept[:3])), own)
        places = torch.arange(_BLOCK, device=key.device)[:, None]
        owners = places.expand(_BLOCK, kept.key.shape[1]).flatten()
        parts.append(seen._replace(visible=seen.visible & (owners == places)))
    return weigh_values(call, parts)


def _sequence_ids(cu_seqlens_k: Tensor, length: int) -> Tensor:
    """Return each token's sequence index, plus one more entry. ONNX has no `searchsorted`."""
    return (
        cu_seqlens_k.new_zeros(length + 1)
        .scatter_add(0, cu_seqlens_k, torch.ones_like(cu_seqlens_k))
        .cumsum(dim=0)
        - 1
    )
