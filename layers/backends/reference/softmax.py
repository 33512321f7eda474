"""One block of queries attends here, in float32 or wider."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import without_autocast
from layers.backends.ops import AttentionCall, Kept


class Seen(NamedTuple):
    """This holds keys and values in pieces `[B, tokens, Nkv, D]`, and their queries, `[B, Sq, N, D]`."""

    query: Tensor
    keys: Iterable[Tensor]
    values: Iterable[Tensor]
    visible: Tensor  # [B or 1, Sq, all tokens]
    bias: Tensor | None = None  # [B or 1, N, Sq, all tokens]


def in_window(call: AttentionCall, queries: Tensor, keys: Tensor) -> Tensor:
    """Build `Seen.visible` from positions `[B or 1, count]`. A key at a negative position is hidden."""
    behind, ahead = call.reach()
    distance = queries[:, :, None] - keys[:, None]
    return (distance <= behind) & (distance >= -ahead) & (keys[:, None] >= 0)


def alibi(call: AttentionCall, queries: Tensor, keys: Tensor) -> Tensor | None:
    """Build `Seen.bias` from positions `[B or 1, count]`. The slopes are `[N]`, `[B, N]` or `[B, Sq, N]`."""
    if (slopes := call.alibi_slopes) is None:
        return None
    slopes = slopes.transpose(1, 2) if slopes.dim() == 3 else slopes[..., None]
    wide = torch.promote_types(call.query.dtype, torch.float32)
    return -slopes.to(wide)[..., None] * (queries[:, None, :, None] - keys[:, None, None]).abs()


def seen_kept(call: AttentionCall, kept: Kept, positions: Tensor) -> Seen:
    """Return the keep_first tokens outside the windows of the queries, which are at `positions`."""
    visible = call.sees_kept(positions, kept.positions)
    value = kept.value.where(visible.any(dim=1)[:, :, None, None], 0)
    query = call.query if call.kept_query is None else call.kept_query
    return Seen(query, [kept.key], [value], visible, alibi(call, positions, kept.positions))


def weigh_values(
    call: AttentionCall, parts: Sequence[Seen], generator: torch.Generator | None = None
) -> Tensor:
    """Attend to all the parts and the sinks in one softmax."""
    batch, queries, heads, _ = call.query.shape
    kv_heads = call.keys.key.shape[2]
    # No size is left as -1, since an export cannot always prove that it divides.
    folded, unfolded = (batch, kv_heads, heads // kv_heads * queries), (batch, heads, queries)
    wide = torch.promote_types(call.query.dtype, torch.float32)

    def score(seen: Seen) -> Tensor:
        # The heads of a group become rows of one matrix, so they share their KV head without a copy.
        rows = (seen.query.to(wide) * call.scale).transpose(1, 2).reshape(*folded, seen.query.shape[3])
        pieces = [rows @ key.to(wide).permute(0, 2, 3, 1) for key in seen.keys]
        scores = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-1)
        scores = scores.view(*unfolded, scores.shape[3])
        if call.softcap is not None:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        if seen.bias is not None:
            scores = scores + seen.bias
        return scores.where(seen.visible[:, None], -torch.inf)

    with without_autocast(call.query):
        logits = [score(seen) for seen in parts]
        # Without learned sinks, one at the lowest float takes all the weight of a query that sees no key.
        limits = torch.finfo(wide)
        sinks = logits[0].new_full((heads,), limits.min) if call.sinks is None else call.sinks.to(wide)
        logits.append(sinks.clamp(limits.min, limits.max)[:, None, None].expand(*unfolded, 1))
        weights = torch.cat(logits, dim=-1).softmax(dim=-1)
        lse = torch.cat(logits, dim=-1).logsumexp(dim=-1, keepdim=True) if call.with_lse else None
        if generator is not None:
            stays = torch.empty_like(weights).bernoulli_(1 - call.dropout, generator=generator)
            weights = weights * stays.div_(1 - call.dropout)
        elif call.dropout:
            weights = F.dropout(weights, call.dropout)

        weights, output, done = weights.view(*folded, weights.shape[3]), None, 0
        for seen in parts:
            for value in seen.values:
                share = weights.narrow(-1, done, value.shape[1]) @ value.to(wide).transpose(1, 2)
                output, done = share if output is None else output + share, done + value.shape[1]
    assert output is not None
    output = output.view(*unfolded, output.shape[3])
    if lse is None:
        return output.transpose(1, 2).to(call.query.dtype)
    return torch.cat((output, lse.masked_fill(lse == limits.min, torch.inf)), dim=-1).transpose(1, 2)
