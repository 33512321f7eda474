"""FlexAttention, for padding, soft caps, sinks and float32. Blocks outside the window are skipped.

Each query's first and last key are data, and lengths are padded to powers of two, so the number of
compiled kernels grows only with the logarithm of the length.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends import packing
from layers.backends.attention_op import opaque_in_graphs
from layers.backends.calls import Attention
from layers.tracing import raw_memory_refusal

_BLOCK = 128
_MOST_KERNELS = 1024


def refusal(call: Attention) -> str | None:
    query, sizes = call.query, (call.query.shape[3], call.keys.value.shape[3])
    if torch.compiler.is_compiling() and call.needs_gradient():
        return "in a graph it runs as one operator, which has no backward"
    if reason := raw_memory_refusal() or packing.option_refusal(call._replace(softcap=None), sinks=True):
        return reason
    if query.shape[1] == 1:
        return "a decode step has no blocks to skip"
    if call.keys.paging is not None and call.keys.paging.totals is not None:
        return "it takes packed queries only with keys that are not paged"
    if query.dtype == torch.float64:
        return "it does not take float64"
    if min(sizes) < 16 or max(sizes) > 256:
        return f"it takes head sizes from 16 to 256, not {sizes}"
    if not query.is_cuda and call.needs_gradient():
        return "it has a backward on CUDA only"
    return None


@functools.cache
def _compiled() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    # Uncompiled it would build the whole score matrix, so running out of kernels has to be an error.
    return torch.compile(  # type: ignore[call-overload]
        flex_attention, dynamic=False, fullgraph=True, recompile_limit=_MOST_KERNELS, isolate_recompiles=True
    )


def padded_length(tokens: int) -> int:
    return max(_BLOCK, 1 << (tokens - 1).bit_length())


def _key_ranges(call: Attention, keys: int) -> tuple[Tensor, Tensor]:
    """The first and the last key that each query sees, among the last `keys`."""
    behind, ahead = (min(reach, keys) for reach in call.reach())
    device = call.query.device
    positions = torch.arange(keys - call.query.shape[1], keys, device=device)
    bounds = torch.tensor([0, keys], device="cpu") if call.bounds is None else call.bounds
    edges = (bounds - (bounds[-1] - keys)).clamp(min=0).to(device)
    sequence = torch.searchsorted(edges, positions, right=True)
    return (positions - behind).maximum(edges[sequence - 1]), (positions + ahead).minimum(edges[sequence] - 1)


def block_mask(
    first: Tensor, last: Tensor, real: Tensor, sink_slot: int | None, backward: bool = False
) -> Any:
    """`first` and `last` are `[Sq]` and `real` is `[B, Sk]`, all padded. Every query also sees the sink."""
    from torch.nn.attention.flex_attention import BlockMask

    sink = torch.tensor(-1 if sink_slot is None else sink_slot, device=real.device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (real[batch, key] & (first[query] <= key) & (key <= last[query])) | (key == sink)

    blocks = torch.arange(real.shape[1] // _BLOCK, device=real.device)
    lowest, highest = (
        first.view(-1, _BLOCK).amin(dim=1, keepdim=True),
        last.view(-1, _BLOCK).amax(dim=1, keepdim=True),
    )
    touched = ((lowest // _BLOCK <= blocks) & (blocks <= highest // _BLOCK)) | (blocks == sink // _BLOCK)
    counts, order = touched.sum(dim=1).int(), touched.int().argsort(dim=1, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(
        counts[None, None],
        order[None, None],
        BLOCK_SIZE=_BLOCK,
        mask_mod=sees,
        compute_q_blocks=backward,
        seq_lengths=(len(first), real.shape[1]),
    )


def _attend(call: Attention) -> Tensor:
    key, value, mask = packing.in_reach(call).cleaned()[:3]
    queries, keys = call.query.shape[1], key.shape[1]
    # A sink is one more key, in the first padding slot: its value is zero and its score is replaced.
    query_slots, key_slots = padded_length(queries), padded_length(keys + (call.sinks is not None))
    first, last = _key_ranges(call, keys)
    first = F.pad(first, (0, query_slots - queries), value=key_slots)
    last = F.pad(last, (0, query_slots - queries), value=-1)
    real = F.pad(
        key.new_ones(key.shape[:2], dtype=torch.bool) if mask is None else mask, (0, key_slots - keys)
    )
    softcap, sinks = call.softcap, None if call.sinks is None else call.sinks.float()
    sink_slot = torch.tensor(keys, device=key.device)

    def adjust(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = score if softcap is None else torch.tanh(score / softcap) * softcap
        return score if sinks is None else torch.where(key == sink_slot, sinks[head], score)

    def padded(tensor: Tensor, slots: int) -> Tensor:
        return F.pad(tensor.transpose(1, 2), (0, 0, 0, slots - tensor.shape[1])).contiguous()

    output = _compiled()(
        padded(call.query, query_slots),
        padded(key, key_slots),
        padded(value, key_slots),
        score_mod=adjust,
        block_mask=block_mask(
            first, last, real.contiguous(), None if sinks is None else keys, call.needs_gradient()
        ),
        scale=call.scale,
        enable_gqa=True,
    )
    return output[:, :, :queries].transpose(1, 2).to(call.query.dtype)


attend = opaque_in_graphs("attend_flex", _attend)
