"""PyTorch's flash kernels: SDPA for a decode step, and `varlen_attn` for a band of keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends import packing
from layers.backends.calls import Attention
from layers.tracing import constant_in_graphs


def decode_refusal(call: Attention) -> str | None:
    if call.query.shape[1] != 1 or packing.is_packed(call):
        return "it knows no window, so it serves single queries only"
    return packing.option_refusal(call)


def decode(call: Attention) -> Tensor:
    keys = packing.in_reach(call).cleaned()
    batch, _, heads, size = call.query.shape
    # The heads of a group become the queries of their KV head, which is then read once.
    query = call.query.reshape(batch, keys.key.shape[2], -1, size)
    mask = None if keys.mask is None else keys.mask[:, None, None]
    key, value = keys.key.transpose(1, 2), keys.value.transpose(1, 2)
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=call.scale)
    if mask is not None:
        output = output.where(mask.any(dim=-1, keepdim=True), 0)
    return output.reshape(batch, 1, heads, -1).to(query.dtype)


@constant_in_graphs
def flash_capability(device: torch.device) -> tuple[int, int] | None:
    """The compute capability, if this build has FlashAttention for the device."""
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return None
    return torch.cuda.get_device_capability(device)


def varlen_refusal(call: Attention) -> str | None:
    capability = flash_capability(call.query.device)
    if capability is None or capability < (8, 0):
        return "it needs a CUDA device of compute capability 8.0 or above"
    if reason := packing.option_refusal(call) or packing.band_refusal(call):
        return reason
    if call.query.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 and bfloat16, not {call.query.dtype}"
    size, value_size = call.query.shape[3], call.keys.value.shape[3]
    most = 192 if call.needs_gradient() else 256  # its backward needs more shared memory than some cards have
    if size != value_size or size % 8 or size > most:
        return f"it takes one head size, a multiple of 8 up to {most}, not {size} and {value_size}"
    return None


def varlen(call: Attention) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value, query_ends, key_ends = packing.pack(call)
    queries, keys = packing.sequence_lengths(call)
    edges = [
        torch.tensor([0, *ends], dtype=torch.int32, device=query.device) for ends in (query_ends, key_ends)
    ]
    behind = -1 if call.window is None else min(call.window - 1, max(keys))  # -1 is no limit
    output = varlen_attn(
        query,
        key,
        value,
        edges[0],
        edges[1],
        max(queries),
        max(keys),
        scale=call.scale,
        window_size=(behind, 0 if call.causal else behind),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    assert isinstance(output, Tensor)
    return output.unflatten(0, call.query.shape[:2])
