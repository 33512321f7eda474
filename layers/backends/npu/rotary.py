"""Ascend's documented rotary operators each have limits, and compute in the input's dtype."""

import torch
from torch import Tensor

from layers._support.overlap import overlap
from layers._support.torch_state import needs_gradient
from layers.backends.custom_ops.rotary import operand_refusal
from layers.backends.npu import devices
from layers.backends.ops import RotaryCall

UNIFIED_BUFFER_BYTES = {"A2": 192 * 1024, "A3": 192 * 1024, "310P": 248 * 1024, "950": 248 * 1024}
_MOST_FUSED_HEADS = 255


def pair_refusal(call: RotaryCall) -> str | None:
    if call.key is None:
        return "it needs a key"
    if needs_gradient(call.query, call.key):
        return "it has no backward"
    return operand_refusal(call)


def head_counts(call: RotaryCall) -> list[int]:
    return [call.by_head(operand).shape[2] for operand in call.operands()]


def writable_parts(call: RotaryCall) -> list[Tensor]:
    """Return the channels to rotate, `[B, S, N, R]` and contiguous, for an operator to overwrite.

    They are the operands' own memory only where the call is in place. It is not for a graph.
    """
    parts = [call.by_head(operand)[..., : call.cos.shape[-1]] for operand in call.operands()]
    if call.inplace and not overlap(*parts):
        torch.autograd.graph.increment_version(call.operands())  # the operators do not declare their writes
        return [part.contiguous() for part in parts]
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


def deliver_parts(call: RotaryCall, parts: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    """Put the unrotated channels back behind the rotated ones."""
    rotary_dim = call.cos.shape[-1]
    if call.inplace and not torch.compiler.is_compiling():
        for operand, part in zip(call.operands(), parts, strict=True):
            target = call.by_head(operand)[..., :rotary_dim]
            if target.data_ptr() != part.data_ptr():  # or the operator has written there itself
                target.copy_(part.reshape(target.shape))
        return call.query, call.key
    if rotary_dim < call.head_size:
        tails = [call.by_head(operand)[..., rotary_dim:] for operand in call.operands()]
        parts = [
            torch.cat((part.reshape(*tail.shape[:3], rotary_dim), tail), dim=-1)
            for part, tail in zip(parts, tails, strict=True)
        ]
    return call.deliver(parts)


def _rows_per_token(call: RotaryCall, dtype: torch.dtype) -> list[Tensor]:
    """Return cos and sin as `[B, S, 1, R]`, since most devices do not broadcast them over the batch."""
    batch = call.by_head(call.query).shape[0]
    return [rows.to(dtype).expand(batch, -1, -1, -1).contiguous() for rows in call.rows()]


def unified_buffer_need(heads: int, size: int, dtype: torch.dtype) -> int:
    """Count the bytes of on-chip memory that the fused operator needs for one token's heads.

    A short call needs less, but a model that passed in decode would then fail in prefill.
    """
    working_size = 2 if dtype == torch.float16 else 4
    return (
        5 * heads * size * working_size
        + 4 * size * dtype.itemsize
        + (8 * size if dtype == torch.bfloat16 else 0)
    )


def fused_refusal(call: RotaryCall) -> str | None:
    dtype, size = call.query.dtype, call.cos.shape[-1]
    reason = devices.refusal("npu_apply_rotary_pos_emb", UNIFIED_BUFFER_BYTES, devices.ALL_DTYPES, dtype)
    if reason := reason or pair_refusal(call):
        return reason
    if torch.compiler.is_compiling():
        return (
            "it overwrites its inputs without declaring so, and a compiler may drop a copy that shields them"
        )
    if call.interleaved:
        return "it ignores the interleaved mode on most devices"
    soc, heads = devices.family(), sum(head_counts(call))
    if size > 1024 if soc == "950" else size not in (64, 128):
        return f"it rotates {'at most 1024' if soc == '950' else '64 or 128'} channels, not {size}"
    need, room = unified_buffer_need(heads, size, dtype), UNIFIED_BUFFER_BYTES[soc]
    if need > room:
        name = str(dtype).removeprefix("torch.")
        return f"{heads} heads in {name} need {need:,} bytes of {room:,} in the Unified Buffer"
    if heads > _MOST_FUSED_HEADS:
        return f"it takes at most {_MOST_FUSED_HEADS} heads, not {heads}"
    return None


def fused(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    rotated = devices.library().npu_apply_rotary_pos_emb(
        *writable_parts(call), *_rows_per_token(call, call.query.dtype)
    )
    return deliver_parts(call, list(rotated))


def mrope_refusal(call: RotaryCall) -> str | None:
    dtype, rotary_dim = call.query.dtype, call.cos.shape[-1]
    if reason := devices.refusal("npu_mrope", ("A2", "A3"), devices.ALL_DTYPES, dtype) or pair_refusal(call):
        return reason
    if torch.compiler.is_compiling():
        return "TorchAir has no converter for it"
    multiple = 16 if dtype == torch.float32 else 32
    if call.head_size % multiple or rotary_dim % multiple:
        return f"head size {call.head_size} and rotary_dim {rotary_dim} must be multiples of {multiple}"
    return None


def mrope(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    # The call's own rows serve as the cache, so no position can lie outside it.
    halves = [rows.flatten(0, 2).chunk(2, dim=-1)[0] for rows in _rows_per_token(call, call.query.dtype)]
    cache = torch.cat(halves, dim=-1)
    query, key = (operand.reshape(len(cache), -1) for operand in call.operands())
    positions = torch.arange(len(cache), device=cache.device)
    mode = "interleave" if call.interleaved else "half"
    return call.deliver(
        list(devices.library().npu_mrope(positions, query, key, cache, call.head_size, rotary_mode=mode))
    )


def mul_refusal(call: RotaryCall) -> str | None:
    size, families = call.cos.shape[-1], ("910", "310P", "A2", "A3", "950")
    reason = devices.refusal("npu_rotary_mul", families, devices.ALL_DTYPES, call.query.dtype)
    if reason := reason or operand_refusal(call):
        return reason
    if devices.family() in ("910", "310P") and (size != 128 or call.interleaved):
        return f"on {devices.family()} it rotates 128 channels in NeoX style only"
    if size >= 896 or max(head_counts(call)) >= 1000:
        return f"it takes under 896 channels and 1,000 heads, not {size} and {max(head_counts(call))}"
    if call.interleaved and torch.compiler.is_compiling():
        return "TorchAir drops its interleaved mode"
    if call.table is not None and call.table.peak_amplitude > 1:
        return "cos and sin must lie within [-1, 1], but their amplitude may be above 1"
    return None


def mul(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    # All tokens as one batch row, the only form that the interleaved mode takes.
    size = call.cos.shape[-1]
    cos, sin = (rows.view(1, -1, 1, size) for rows in _rows_per_token(call, call.query.dtype))
    parts = [
        call.by_head(operand)[..., :size].flatten(0, 1)[None].contiguous() for operand in call.operands()
    ]
    if call.interleaved:
        cos, sin = (rows[..., : size // 2].repeat_interleave(2, dim=-1) for rows in (cos, sin))
    mode = "interleave" if call.interleaved else "half"
    return deliver_parts(call, [devices.library().npu_rotary_mul(part, cos, sin, mode) for part in parts])
