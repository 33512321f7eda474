"""Native window attention for inference, with every option but dropout, and the cache write."""

import torch
from torch import Tensor

from layers.backends.attention_op import opaque_in_graphs
from layers.backends.calls import Attention, Store
from layers.backends.cpu import native
from layers.backends.cpu.native import address, adjacent_channels
from layers.backends.cpu.recording import Length
from layers.tracing import PLAIN_TYPES

_FARTHEST = 2**40  # past any length, yet safe to multiply by a head count


def refusal(call: Attention) -> str | None:
    keys = call.keys
    if call.dropout:
        return "it has no dropout"
    if keys.mask is not None and type(keys.mask) not in PLAIN_TYPES:
        return f"it takes a plain tensor as the mask, not a {type(keys.mask).__name__}"
    return native.refusal((call.query, keys.key, keys.value, call.sinks, call.kept_query))


def _launch(call: Attention) -> Tensor:
    key, value, mask, length, kept, _ = call.keys
    query, query_strides = adjacent_channels(call.query)
    key, key_strides = adjacent_channels(key)
    value, value_strides = adjacent_channels(value)
    batch, queries, heads, head_size = query.shape
    _, slots, kv_heads, value_size = value.shape
    output = query.new_empty((batch, queries, heads, value_size))
    mask = None if mask is None else mask.contiguous()
    sinks = None if call.sinks is None else call.sinks.float().contiguous()
    bounds = None if call.bounds is None else torch.tensor(call.bounds, device="cpu")
    behind, ahead = call.reach()

    kept_arguments: list[int | tuple[int, ...]] = []
    if kept is not None:
        kept_query = query if call.kept_query is None else call.kept_query
        held = [adjacent_channels(tensor) for tensor in (kept_query, kept.key, kept.value)]
        positions = kept.positions.contiguous()
        pointers = [item for tensor, strides in held for item in (tensor.data_ptr(), strides)]
        kept_arguments = [positions.shape[1], *pointers, positions.data_ptr()]

    native.launch(
        native.kernels.attend, native.DTYPES[query.dtype],
        query.data_ptr(), query_strides, key.data_ptr(), key_strides, value.data_ptr(), value_strides,
        output.data_ptr(), address(mask), address(sinks), address(bounds),
        batch if bounds is None else len(bounds) - 1, queries, Length(length), slots,
        heads, kv_heads, head_size, value_size, min(behind, _FARTHEST), min(ahead, _FARTHEST), call.causal,
        call.scale, call.softcap or 0.0, torch.get_num_threads(), *kept_arguments,
    )  # fmt: skip
    return output


attend = opaque_in_graphs("attend_cpu", _launch)


def store_refusal(call: Store) -> str | None:
    if torch.compiler.is_compiling():
        return "the compiler writes in place by itself"
    return native.refusal(call[:4])


def store(call: Store) -> None:
    key, strides = adjacent_channels(call.key)
    batch, tokens, heads, channels = key.shape
    arguments: list[int | tuple[int, ...]] = [
        key.data_ptr(),
        strides,
        call.key_ring.data_ptr(),
        call.key_ring.stride(),
        channels,
    ]
    if call.value is not None:
        value, strides = adjacent_channels(call.value)
        arguments += (
            value.data_ptr(),
            strides,
            call.value_ring.data_ptr(),
            call.value_ring.stride(),
            value.shape[3],
        )
    native.launch(
        native.kernels.store,
        native.DTYPES[key.dtype],
        batch,
        tokens,
        heads,
        Length(call.start),
        call.key_ring.shape[1],
        *arguments,
    )
