"""A single query goes through `scaled_dot_product_attention`, over a copy of the keys in its reach."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from layers.backends.ops import AttentionCall
from layers.backends.vendor import packing
from layers.backends.vendor.merge_sinks import visible_kept

# Not cuDNN, which Hopper tries first: it builds a plan for each key length, and each step has a new one.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def refusal(call: AttentionCall) -> str | None:
    if call.query.shape[1] != 1 or packing.is_packed(call):
        return "it knows no window, so it serves single queries only"
    return packing.option_refusal(call, kept=True)


def attend(call: AttentionCall) -> Tensor:
    query, (key, value, mask) = call.query, packing.in_reach(call)[:3]
    batch, _, heads, size = query.shape
    if call.keys.kept is not None:
        kept_key, kept_value, visible = visible_kept(call)
        if call.kept_query is not None:  # side by side, each of the two queries meets only its own keys
            query = torch.cat((query, call.kept_query), dim=-1)
            key, kept_key = F.pad(key, (0, size)), F.pad(kept_key, (size, 0))
        mask = visible.new_ones(key.shape[:2]) if mask is None else mask
        key, value, mask = (
            torch.cat((near, kept.to(near.dtype)), dim=1)
            for near, kept in ((key, kept_key), (value, kept_value), (mask, visible[:, 0]))
        )
    # The heads of a group become the queries of their KV head, which is then read once.
    query = query.reshape(batch, key.shape[2], -1, key.shape[3])
    mask = None if mask is None else mask[:, None, None]
    with sdpa_kernel(_KERNELS):
        output = F.scaled_dot_product_attention(
            query, key.transpose(1, 2), value.transpose(1, 2), mask, scale=call.scale
        )
    if mask is not None:
        output = output.where(mask.any(dim=-1, keepdim=True), 0)
    return output.reshape(batch, 1, heads, -1).to(query.dtype)
