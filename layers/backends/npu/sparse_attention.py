"""Ascend has operators for DeepSeek's indexer, and for attention to chosen latents.

Both take packed, causal sequences over pages, whose lengths stay on the device. Other queries, such as those
of V4's compressed keys, each go as a sequence of their own, as long as the number of keys that they see.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES, needs_gradient
from layers.backends.common.page_format import LATENT_SIZE, ROPE_SIZE
from layers.backends.npu import devices
from layers.backends.npu.attention import MOST_LATENT_HEADS, latent_queries
from layers.backends.ops import (
    AttentionCall,
    Distant,
    IndexerCall,
    Keys,
    Places,
    SparseAttentionCall,
    SplitLatents,
)
from layers.backends.vendor import packing
from layers.backends.vendor.block_tables import once_per_step, paging_of
from layers.backends.vendor.refusals import unknown_field_refusal

_ATTENTION = "npu_sparse_flash_attention"
_PAGE_STEP, _LARGEST_PAGE = 16, 1024
_PAGE_SIZE = 128  # for keys that come without pages
_INDEX_HEADS, _INDEX_SIZE = 64, 128
_FIELDS = "query", "near", "window", "distant", "chosen", "run", "scale", "dropout", "sinks"


def _refusal(operator: str, query: Tensor, keys: Keys) -> str | None:
    reason = devices.refusal(operator, ("A2", "A3", "950"), devices.HALF_DTYPES, query.dtype)
    if reason := reason or unknown_field_refusal(keys, "key", "value", "paging"):
        return reason
    if type(query) not in PLAIN_TYPES or query.numel() == 0 or keys.key.numel() == 0:
        return "it takes plain tensors that are not empty"
    if keys.key.dtype != query.dtype:
        return f"the keys are {keys.key.dtype}, but the query is {query.dtype}"
    if keys.key.shape[2] != 1:
        return f"it takes one KV head, not {keys.key.shape[2]}"
    if keys.paging is not None and ((size := keys.paging.page_size) % _PAGE_STEP or size > _LARGEST_PAGE):
        return f"its page size is a multiple of {_PAGE_STEP} up to {_LARGEST_PAGE:,}, not {size}"
    return None


def _in_pages(distant: Distant, keys: Tensor) -> Tensor:
    """Return `keys`, which are some channels of the distant ones, as contiguous pages."""
    if distant.keys.paging is None:
        keys = F.pad(keys, (0, 0, 0, 0, 0, -keys.shape[1] % _PAGE_SIZE))
        keys = keys.reshape(-1, _PAGE_SIZE, *keys.shape[2:])
    return keys.contiguous()


def _sequences(distant: Distant, lengths_name: str) -> dict[str, Any]:
    """Return the arguments that describe the sequences. The two operators name the keys' lengths apart."""
    key, paging, (batch, tokens) = distant.keys.key, distant.keys.paging, distant.rows.shape

    def up_to(count: int, step: int = 1) -> Tensor:
        return torch.arange(step, count + 1, step, dtype=torch.int32, device=key.device)

    if paging is not None and distant.causal:
        table, lengths = paging.table.contiguous(), paging.lengths
        ends = up_to(batch * tokens, tokens) if paging.cu_seqlens is None else paging.cu_seqlens[1:].int()
    else:
        pages = -(-key.shape[1] // _PAGE_SIZE)
        table = (up_to(len(key) * pages) - 1).view(-1, pages) if paging is None else paging.table
        table, lengths = table.index_select(0, distant.rows.flatten()), distant.counts.flatten()
        ends = up_to(batch * tokens)
    return {
        "layout_query": "TND",
        "actual_seq_lengths_query": ends,
        "block_table": table,
        lengths_name: lengths.int(),
    }


def indexer_refusal(call: IndexerCall) -> str | None:
    reason = _refusal("npu_lightning_indexer", call.query, call.distant.keys)
    if reason := reason or unknown_field_refusal(call, "query", "weights", "distant", "budget"):
        return reason
    heads, size = call.query.shape[2:]
    if heads > _INDEX_HEADS or size != _INDEX_SIZE:
        return f"it takes up to {_INDEX_HEADS} heads of {_INDEX_SIZE}, not {heads} of {size}"
    if call.weights is not None and call.weights.dtype != call.query.dtype:
        return f"the heads' weights are {call.weights.dtype}, but the query is {call.query.dtype}"
    if call.budget > 8192 or (call.budget > 2048 and call.budget % 1024):
        return f"it chooses up to 2,048 keys, or a multiple of 1,024 up to 8,192, not {call.budget:,}"
    return None


def select(call: IndexerCall) -> Tensor:
    query, distant = call.query, call.distant
    weights = torch.ones_like(query[..., 0]) if call.weights is None else call.weights
    lacking = _INDEX_HEADS - query.shape[2]  # only 64 heads suit every SoC and every CANN
    chosen, _ = devices.library().npu_lightning_indexer(
        F.pad(query, (0, 0, 0, lacking)).flatten(0, 1).contiguous(),
        _in_pages(distant, distant.keys.key),
        F.pad(weights, (0, lacking)).flatten(0, 1).contiguous(),
        layout_key="PA_BSND",
        sparse_count=call.budget,
        **_sequences(distant, "actual_seq_lengths_key"),
    )
    return chosen.view(*query.shape[:2], call.budget)


def _heads_refusal(query: Tensor, keys: Keys) -> str | None:
    heads, size, value_size = *query.shape[2:], keys.value.shape[3]
    if heads > MOST_LATENT_HEADS or (size, value_size) != (LATENT_SIZE + ROPE_SIZE, LATENT_SIZE):
        return (
            f"it takes up to {MOST_LATENT_HEADS} heads over latents of {LATENT_SIZE} + {ROPE_SIZE}, "
            f"not {heads} over keys of {size} and values of {value_size}"
        )
    return None


def _are_uncached_latents(keys: Keys) -> bool:
    if keys.paging is not None or torch.compiler.is_compiling():  # a graph has no addresses
        return False
    return keys.key.data_ptr() == keys.value.data_ptr() and keys.key.stride() == keys.value.stride()


def refusal(call: SparseAttentionCall) -> str | None:
    query, keys = call.query, call.distant.keys
    if reason := _refusal(_ATTENTION, query, keys):
        return reason
    if call.window or call.sinks is not None or call.chosen is None or call.run != 1:
        return "it attends to single chosen keys, without a window or sinks"
    if call.dropout or needs_gradient(query, keys.key, keys.value):
        return "it has no dropout and no backward"
    if reason := _heads_refusal(query, keys):
        return reason
    if not (isinstance(keys, SplitLatents) or _are_uncached_latents(keys)):
        return "its values are the leading channels of the keys, which pages must hold apart from the rest"
    return unknown_field_refusal(call, *_FIELDS)


def _seen_first(chosen: Tensor, seen: Tensor) -> Tensor:
    """Order the indices as the operator wants them, with -1 last. An NPU sorts integers on its slow cores."""
    return chosen.where(seen, -1).float().sort(descending=True).values.int()


def _attend_to(chosen: Tensor, query: Tensor, distant: Distant, scale: float) -> Tensor:
    batch, tokens, heads, _ = query.shape
    query, query_rope = latent_queries(query.flatten(0, 1))
    key, value = distant.keys[:2]
    latents, key_rope = _in_pages(distant, value), _in_pages(distant, key[..., -ROPE_SIZE:])
    output, _, _ = devices.library().npu_sparse_flash_attention(
        query,
        latents,
        latents,
        chosen.flatten(0, 1)[:, None],
        scale,
        query_rope=query_rope,
        key_rope=key_rope,
        layout_kv="PA_BSND",
        attention_mode=2,  # over latents; the default is not implemented
        **_sequences(distant, "actual_seq_lengths_kv"),
    )
    return output.view(batch, tokens, -1, LATENT_SIZE)[:, :, :heads]


def attend(call: SparseAttentionCall) -> Tensor:
    assert call.chosen is not None
    chosen = _seen_first(call.chosen, call.chosen < call.distant.counts[..., None])
    return _attend_to(chosen, call.query, call.distant, call.scale)


def in_reach_refusal(call: AttentionCall) -> str | None:
    if not isinstance(call.keys, SplitLatents):
        return "it is for DeepSeek's latents in our own pages"
    reason = _refusal(_ATTENTION, call.query, call.keys._replace(mask=None))
    if reason := reason or packing.option_refusal(call) or packing.gather_refusal(call):
        return reason
    return "it has no backward" if call.needs_gradient() else _heads_refusal(call.query, call.keys)


def attend_in_reach(call: AttentionCall) -> Tensor:
    """Choose all keys in reach. This serves the windows, padding and graphs that the dense operator lacks."""
    paging, mask = paging_of(call), call.keys.mask

    def choose() -> tuple[Tensor, Tensor, Tensor]:
        rows, own = Places.of(paging, call.query.shape[1])
        count = min(call.keys_in_reach(), call.window or paging.slots)
        positions = own[..., None] - torch.arange(count, device=own.device)
        seen = positions >= 0
        if mask is not None:
            seen = seen & mask[paging.locate(positions.clamp(min=0), rows[..., None])]
        return _seen_first(positions % paging.slots, seen), rows, (own + 1).clamp(max=paging.slots)

    chosen, rows, counts = once_per_step(paging, ("keys in reach", call.window), choose)
    output = _attend_to(chosen, call.query, Distant(call.keys, rows, counts), call.scale)
    return output if mask is None else output.where(chosen[..., :1, None] >= 0, 0)
