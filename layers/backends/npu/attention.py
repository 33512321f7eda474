"""Ascend's attention operators over ordered keys are each used only inside their documented limits.

Their scale defaults to 1, so it is always passed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.backends.common.page_format import LATENT_SIZE, ROPE_SIZE
from layers.backends.npu import devices
from layers.backends.npu.masks import Attended, attend_in_reach, band
from layers.backends.ops import AttentionCall
from layers.backends.vendor import packing
from layers.backends.vendor.merge_sinks import has_sinks, merge_sinks
from layers.backends.vendor.packing import head_counts, head_sizes

INFER = "npu_fused_infer_attention_score"
_Sizes = tuple[tuple[int, int], ...]  # of key and value heads
_PACKED_SIZES = ((128, 128), (192, 128), (192, 192))
MOST_SEQUENCES = 4096
MOST_LATENT_HEADS = 128
_MOST_ROWS = 65_536
_MOST_DECODE_KEYS = 262_144


def inference_refusal(call: AttentionCall, operator: str, *, kept: bool) -> str | None:
    families = ("A2", "A3", "950") if operator == INFER else ("A2", "A3")
    reason = devices.refusal(operator, families, devices.HALF_DTYPES, call.query.dtype)
    if reason := reason or packing.option_refusal(call, kept=kept, sinks=True):
        return reason
    if call.query.shape[0] > _MOST_ROWS:
        return f"it takes at most {_MOST_ROWS:,} rows, not {call.query.shape[0]:,}"
    return "it has no backward" if call.needs_gradient() else None


def heads_refusal(call: AttentionCall) -> str | None:
    heads, kv_heads = head_counts(call)
    if heads > 256 or heads // kv_heads > 64:
        return f"it takes at most 256 heads and 64 per KV head, not {heads} over {kv_heads}"
    return None


def batched_size_refusal(size: int) -> str | None:
    return f"its head size is a multiple of 16 up to 512, not {size}" if size > 512 or size % 16 else None


def decode_refusal(queries: int, keys: int) -> str | None:
    too_long = queries == 1 and keys > _MOST_DECODE_KEYS
    return f"it decodes over at most {_MOST_DECODE_KEYS:,} keys, not {keys:,}" if too_long else None


def run_infer(
    call: AttentionCall, layout: str, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> Attended:
    """Attend `query`, `[B, S, N, D]` whatever the layout. Return the log-sum-exp too if sinks need it."""
    (batch, tokens, heads, _), needs_lse = query.shape, has_sinks(call)
    output, lse = devices.library().npu_fused_infer_attention_score(
        _in_layout(query, layout), key, value, input_layout=layout, num_heads=heads,
        num_key_value_heads=head_counts(call)[1], scale=call.scale, softmax_lse_flag=needs_lse, **options,
    )  # fmt: skip
    output = output.transpose(1, 2) if layout == "BNSD" else output.view(batch, tokens, heads, -1)
    if not needs_lse:
        return Attended(output, None)
    return Attended(
        output, lse.view(batch, tokens, heads) if layout == "TND" else lse[..., 0].transpose(1, 2)
    )


def latent_queries(query: Tensor) -> list[Tensor]:
    """Split `[..., N, 576]` as the operators over latents want it, with zero heads up to a power of two."""
    heads = query.shape[-2]
    query = F.pad(query, (0, 0, 0, (1 << (heads - 1).bit_length()) - heads))
    return [x.contiguous() for x in query.split([LATENT_SIZE, ROPE_SIZE], dim=-1)]


def _in_layout(x: Tensor, layout: str) -> Tensor:
    return (x.flatten(0, 1) if layout == "TND" else x.transpose(1, 2) if layout == "BNSD" else x).contiguous()


def packed_size_refusal(call: AttentionCall, sizes: _Sizes = _PACKED_SIZES) -> str | None:
    if head_sizes(call) not in sizes:
        return f"packed, it takes key and value heads of {sizes}, not {head_sizes(call)}"
    if call.window is not None and head_sizes(call)[1] == 192:  # only later CANNs take it
        return "packed, it takes no window with values of 192"
    return None


def _packed_refusal(call: AttentionCall, sizes: _Sizes = _PACKED_SIZES) -> str | None:
    if reason := packed_size_refusal(call, sizes) or packing.band_refusal(call):
        return reason
    queries, keys = packing.sequence_lengths(call)
    if len(queries) > MOST_SEQUENCES:
        return f"it takes at most {MOST_SEQUENCES:,} sequences, not {len(queries)}"
    return decode_refusal(max(queries), max(keys))


def _is_batched(call: AttentionCall) -> bool:
    """Choose the batched layout, which pads narrower values, unless the packed one takes them as is."""
    size, value_size = head_sizes(call)
    return call.cu_seqlens_k is None and (size == value_size or _packed_refusal(call) is not None)


def infer_refusal(call: AttentionCall) -> str | None:
    reason = inference_refusal(call, INFER, kept=True) or heads_refusal(call) or packing.gather_refusal(call)
    if reason or not _is_batched(call):
        return reason or _packed_refusal(call)
    size, value_size = head_sizes(call)
    if value_size > size:
        return f"its values are no wider than its keys, not {value_size} beside {size}"
    if call.query.shape[1] > 1 and torch.compiler.is_compiling() and packing.is_padded(call):
        return "a loop over dense masks would fix the graph's length"
    return batched_size_refusal(size) or decode_refusal(call.query.shape[1], call.keys_in_reach())


def infer(call: AttentionCall) -> Tensor:
    if not _is_batched(call):
        _, key, value, query_ends, key_ends = packing.pack(call)
        lengths = {"actual_seq_lengths": query_ends, "actual_seq_lengths_kv": key_ends}
        return merge_sinks(call, *run_infer(call, "TND", call.query, key, value, **lengths, **band(call)))
    size, value_size = head_sizes(call)

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: dict[str, Any]) -> Attended:
        value = value if value_size == size else F.pad(value, (0, size - value_size))
        return run_infer(call, "BSND", query, key.contiguous(), value.contiguous(), **mask)

    output, lse = attend_in_reach(call, packing.in_reach(call), kernel)
    return merge_sinks(call, output[..., :value_size], lse)


def sink_refusal(call: AttentionCall) -> str | None:
    if call.sinks is None:
        return "it adds only learned sinks to the first version"
    if reason := inference_refusal(call, f"{INFER}_v2", kept=False) or heads_refusal(call):
        return reason
    if call.sinks.dtype != torch.bfloat16:
        return f"it takes sinks in bfloat16, not {call.sinks.dtype}"
    heads, kv_heads = head_counts(call)
    return _packed_refusal(call, (*_PACKED_SIZES[:2], *([(64, 64)] if heads == kv_heads else [])))


def infer_with_sinks(call: AttentionCall) -> Tensor:
    query, key, value, query_ends, key_ends = packing.pack(call)
    output = devices.library().npu_fused_infer_attention_score_v2(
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
        **band(call),
    )[0]
    return output.unflatten(0, call.query.shape[:2])


def fusion_refusal(call: AttentionCall) -> str | None:
    reason = devices.refusal(
        "npu_fusion_attention", ("A2", "A3", "950"), devices.ALL_DTYPES, call.query.dtype
    )
    if reason := reason or packing.option_refusal(call, dropout=True) or packing.gather_refusal(call):
        return reason
    if torch.compiler.is_compiling():
        return "it is for eager mode only"
    (size, value_size), heads = head_sizes(call), call.query.shape[2]
    if not value_size <= size <= 768 or heads > 256:
        return f"it takes 256 heads of up to 768 and no wider values, not {heads} of {size} and {value_size}"
    if size > 512 and call.needs_gradient() and devices.family() != "950":
        return f"its backward takes heads of up to 512, not {size}"
    if call.cu_seqlens_k is None:
        return "it takes at most a million tokens in a row" if call.keys_in_reach() > 10**6 else None
    _, keys = packing.sequence_lengths(call)
    if len(keys) > 1000 or sum(keys) > 10**6:
        return "it takes at most 1,000 packed sequences, of a million tokens in all"
    return packing.band_refusal(call)


def fusion(call: AttentionCall) -> Tensor:
    def run(layout: str, *tensors: Tensor, **options: Any) -> Tensor:
        return devices.library().npu_fusion_attention(
            *(x.contiguous() for x in tensors), call.query.shape[2], layout, scale=call.scale,
            keep_prob=1 - call.dropout, **options,
        )[0]  # fmt: skip

    def kernel(query: Tensor, key: Tensor, value: Tensor, mask: dict[str, Any]) -> Attended:
        return Attended(run("BSND", query, key, value, **mask), None)

    if call.cu_seqlens_k is None:
        return attend_in_reach(call, packing.in_reach(call), kernel, "tockens").output
    query, key, value, query_ends, key_ends = packing.pack(call)
    lengths = {"actual_seq_qlen": query_ends, "actual_seq_kvlen": key_ends}
    return run("TND", query, key, value, **lengths, **band(call, "tockens"))[None]
