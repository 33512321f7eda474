"""Ascend's attention operators, each used only inside its documented limits.

Their masks are true where a key is hidden, and their scale defaults to 1, so it is always passed.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from layers.backends import packing
from layers.backends.calls import Attention
from layers.backends.npu import chips

_NO_LIMIT = 2**31 - 1
_FULL, _CAUSAL, _BAND = 0, 3, 4  # sparse_mode; the last two align the queries with the last keys
_PACKED_SIZES = ((128, 128), (192, 128), (192, 192))  # of key and value heads
_MOST_DECODE_KEYS = 262_144


def _new_triangle(device: torch.device) -> Tensor:
    """The banded modes take this one mask whatever the lengths, and without it attend to everything."""
    return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


@functools.cache
def _stored_triangle(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a backward pass may have to save it
        return _new_triangle(device)


def _band(call: Attention, spelling: str = "tokens") -> dict[str, Any]:
    if call.window is None and not call.causal:
        return {"sparse_mode": _FULL}
    triangle = (_new_triangle if torch.compiler.is_compiling() else _stored_triangle)(call.query.device)
    if call.window is None:
        return {"sparse_mode": _CAUSAL, "atten_mask": triangle}
    # Both ends of the band are included, so a window of W keys reaches W - 1 back.
    behind, ahead = (min(reach, _NO_LIMIT) for reach in call.reach())
    return {
        "sparse_mode": _BAND,
        "atten_mask": triangle,
        f"pre_{spelling}": behind,
        f"next_{spelling}": ahead,
    }


def _sizes(call: Attention) -> tuple[int, int]:
    return call.query.shape[3], call.keys.value.shape[3]


def _heads(call: Attention) -> tuple[int, int]:
    return call.query.shape[2], call.keys.key.shape[2]


def _inference_refusal(call: Attention, operator: str, *, sinks: bool) -> str | None:
    reason = chips.refusal(operator, ("A2", "A3"), chips.HALF_DTYPES, call.query.dtype)
    if reason := reason or packing.option_refusal(call, sinks=sinks):
        return reason
    if call.needs_gradient():
        return "it has no backward"
    heads, kv_heads = _heads(call)
    if heads > 256 or heads // kv_heads > 64:
        return f"it takes at most 256 heads and 64 per KV head, not {heads} over {kv_heads}"
    return None


def _packed_refusal(call: Attention, sizes: tuple[tuple[int, int], ...]) -> str | None:
    if reason := packing.band_refusal(call):
        return reason
    if _sizes(call) not in sizes:
        return f"packed, it takes key and value heads of {sizes}, not {_sizes(call)}"
    queries, keys = packing.sequence_lengths(call)
    if len(queries) > 4096:
        return f"it takes at most 4,096 sequences, not {len(queries)}"
    if max(queries) == 1 and max(keys) > _MOST_DECODE_KEYS:
        return f"it decodes over at most {_MOST_DECODE_KEYS:,} keys"
    return None


def _is_batched(call: Attention) -> bool:
    return not packing.is_packed(call) and call.query.shape[3] == call.keys.value.shape[3]


def infer_refusal(call: Attention) -> str | None:
    if reason := _inference_refusal(call, "npu_fused_infer_attention_score", sinks=False):
        return reason
    if not _is_batched(call):
        return _packed_refusal(call, _PACKED_SIZES)
    size = call.query.shape[3]
    if size > 512 or size % 16:
        return f"its head size is a multiple of 16 up to 512, not {size}"
    if call.query.shape[1] > 1:
        return packing.band_refusal(call)
    if call.keys_in_reach() > _MOST_DECODE_KEYS:
        return f"it decodes over at most {_MOST_DECODE_KEYS:,} keys"
    return None


def infer(call: Attention) -> Tensor:
    heads, kv_heads = _heads(call)
    shared = {"num_heads": heads, "num_key_value_heads": kv_heads, "scale": call.scale}
    operator = chips.library().npu_fused_infer_attention_score
    if not _is_batched(call):
        query, key, value, query_ends, key_ends = packing.pack(call)
        lengths = {"actual_seq_lengths": query_ends, "actual_seq_lengths_kv": key_ends}
        output = operator(query, key, value, input_layout="TND", **lengths, **shared, **_band(call))[0]
        return output.unflatten(0, call.query.shape[:2])
    if call.query.shape[1] > 1:
        tensors = [tensor.contiguous() for tensor in (call.query, *packing.in_reach(call)[:2])]
        return operator(*tensors, input_layout="BSND", **shared, **_band(call))[0]

    # With one query it ignores the band, so the window goes into the keys passed, or into a mask.
    keys = packing.in_reach(call).cleaned()
    hidden = None if keys.mask is None else (~keys.mask)[:, None, None].contiguous()
    tensors = [tensor.transpose(1, 2).contiguous() for tensor in (call.query, keys.key, keys.value)]
    output = operator(*tensors, input_layout="BNSD", atten_mask=hidden, **shared)[0].transpose(1, 2)
    return output if hidden is None else output.masked_fill(hidden.all(dim=-1, keepdim=True), 0)


def sink_refusal(call: Attention) -> str | None:
    if call.sinks is None:
        return "it adds only learned sinks to the first version"
    if reason := _inference_refusal(call, "npu_fused_infer_attention_score_v2", sinks=True):
        return reason
    if call.sinks.dtype != torch.bfloat16:
        return f"it takes sinks in bfloat16, not {call.sinks.dtype}"
    heads, kv_heads = _heads(call)
    return _packed_refusal(call, (*_PACKED_SIZES[:2], *([(64, 64)] if heads == kv_heads else [])))


def infer_with_sinks(call: Attention) -> Tensor:
    query, key, value, query_ends, key_ends = packing.pack(call)
    output = chips.library().npu_fused_infer_attention_score_v2(
        query,
        key,
        value,
        input_layout="TND",
        actual_seq_qlen=query_ends,
        actual_seq_kvlen=key_ends,
        num_query_heads=query.shape[1],
        num_key_value_heads=key.shape[1],
        softmax_scale=call.scale,
        learnable_sink=call.sinks,
        **_band(call),
    )[0]
    return output.unflatten(0, call.query.shape[:2])


def fusion_refusal(call: Attention) -> str | None:
    reason = chips.refusal("npu_fusion_attention", ("A2", "950"), chips.ALL_DTYPES, call.query.dtype)
    if reason := reason or packing.option_refusal(call, dropout=True) or packing.band_refusal(call):
        return reason
    if torch.compiler.is_compiling():
        return "it is for eager mode only"
    (size, value_size), heads = _sizes(call), call.query.shape[2]
    if size != value_size or size > 768 or heads > 256:
        return f"it takes up to 256 heads of one size up to 768, not {heads} of {size} and {value_size}"
    _, keys = packing.sequence_lengths(call)
    if max(keys) > 10**6 if call.bounds is None else len(keys) > 1000 or sum(keys) > 10**6:
        return "it takes at most a million tokens in a row, and 1,000 packed sequences"
    return None


def fusion(call: Attention) -> Tensor:
    options = {"scale": call.scale, "keep_prob": 1 - call.dropout, **_band(call, spelling="tockens")}
    operator, heads = chips.library().npu_fusion_attention, call.query.shape[2]
    if call.bounds is None:
        tensors = [tensor.contiguous() for tensor in (call.query, *packing.in_reach(call)[:2])]
        return operator(*tensors, heads, "BSND", **options)[0]
    query, key, value, query_ends, key_ends = packing.pack(call)
    return operator(
        query, key, value, heads, "TND", actual_seq_qlen=query_ends, actual_seq_kvlen=key_ends, **options
    )[0][None]
