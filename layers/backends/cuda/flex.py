"""FlexAttention serves padding, soft caps and float32. It skips the blocks outside the window.

Each query's first and last key are data, and lengths are padded to powers of two, so the number of
compiled kernels grows only with the logarithm of the length.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import raw_memory_refusal, recompile_limit
from layers._support.transfer import integers_on
from layers.backends.cuda import devices
from layers.backends.cuda.kernels import power_of_two
from layers.backends.custom_ops.attention import opaque_in_graphs
from layers.backends.ops import AttentionCall
from layers.backends.vendor import packing
from layers.backends.vendor.merge_sinks import merge_sinks

_BLOCK = 128
_MOST_KERNELS = 1024


def refusal(call: AttentionCall) -> str | None:
    query, sizes = call.query, packing.head_sizes(call)
    if torch.compiler.is_compiling() and call.needs_gradient():
        return "in a graph it runs as one operator, which has no backward"
    reason = raw_memory_refusal() or packing.option_refusal(call, softcap=True, kept=True, sinks=True)
    if reason := reason or packing.gather_refusal(call):
        return reason
    if query.shape[1] == 1:
        return "a decode step has no blocks to skip"
    if query.dtype == torch.float64:
        return "it does not take float64"
    if min(sizes) < 16 or max(sizes) > 256:
        return f"it takes head sizes from 16 to 256, not {sizes}"
    if devices.capability(query.device) is None and (call.needs_gradient() or call.keys.kept is not None):
        return "it has a backward, and the log-sum-exp that keep_first needs, on CUDA only"
    return None


@functools.cache
def _compiled() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    # A function of our own, so that its kernels are counted apart from a user's.
    def ours(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        return flex_attention(query, key, value, **options)

    return torch.compile(ours, dynamic=False, fullgraph=True)


def run_kernel(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    compiled = _compiled()
    # Uncompiled it would build the whole score matrix, so running out of kernels has to be an error.
    with recompile_limit(_MOST_KERNELS, accumulated=True):
        return compiled(query, key, value, **options)


def padded_length(tokens: int) -> int:
    return max(_BLOCK, power_of_two(tokens))


def _key_ranges(call: AttentionCall, keys: int) -> tuple[Tensor, Tensor]:
    """Return the first and the last key that each query sees, among the last `keys`."""
    behind, ahead = (min(reach, keys) for reach in call.reach())
    device = call.query.device
    positions = torch.arange(keys - call.query.shape[1], keys, device=device)
    if call.cu_seqlens_k is None:
        return (positions - behind).clamp(min=0), (positions + ahead).clamp(max=keys - 1)
    cu_seqlens_k = (call.cu_seqlens_k - (call.cu_seqlens_k[-1] - keys)).clamp(min=0)
    offsets = integers_on(device, cu_seqlens_k.tolist())
    sequence = torch.searchsorted(offsets, positions, right=True)
    return (positions - behind).maximum(offsets[sequence - 1]), (positions + ahead).minimum(
        offsets[sequence] - 1
    )


def block_mask(
    first: Tensor, last: Tensor, real: Tensor, sink_slot: int | None, backward: bool = False
) -> Any:
    """Build the mask from padded `first` and `last`, `[Sq]`, and `real`, `[B, Sk]`. All see the sink."""
    from torch.nn.attention.flex_attention import BlockMask

    sink = torch.full((), -1 if sink_slot is None else sink_slot, device=real.device)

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


def _attend(call: AttentionCall) -> Tensor:
    from torch.nn.attention.flex_attention import AuxRequest

    key, value, mask = packing.in_reach(call)[:3]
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
    sink_slot = torch.full((), keys, device=key.device)

    def adjust(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        score = score if softcap is None else torch.tanh(score / softcap) * softcap
        return score if sinks is None else torch.where(key == sink_slot, sinks[head], score)

    def padded(tensor: Tensor, slots: int) -> Tensor:
        return F.pad(tensor.transpose(1, 2), (0, 0, 0, slots - tensor.shape[1])).contiguous()

    found = run_kernel(
        padded(call.query, query_slots),
        padded(key, key_slots),
        padded(value, key_slots),
        score_mod=adjust,
        block_mask=block_mask(
            first, last, real.contiguous(), None if sinks is None else keys, call.needs_gradient()
        ),
        scale=call.scale,
        enable_gqa=True,
        return_aux=None if call.keys.kept is None else AuxRequest(lse=True),
    )
    output, lse = (found, None) if call.keys.kept is None else (found[0], found[1].lse[:, :, :queries].mT)
    output = output[:, :, :queries].transpose(1, 2).to(call.query.dtype)
    return merge_sinks(call._replace(sinks=None), output, lse)


attend = opaque_in_graphs("attend_flex", _attend)
