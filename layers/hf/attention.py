"""A patched transformers model calls this attention function."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.masking_utils import causal_mask_function

from layers.attention.sliding_window import SlidingWindowAttention, attend_with_sinks
from layers.hf import packed_documents
from layers.hf.fallback import Fallback
from layers.hf.mask import MaskPattern

_shared_layer = functools.lru_cache(maxsize=64)(SlidingWindowAttention)


class _Operands(NamedTuple):
    query: Tensor  # [B, S, N, D]
    key: Tensor
    value: Tensor
    sinks: Tensor | None
    key_mask: Tensor | None


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskPattern | Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Attend for `AttentionInterface`: take `[B, N, S, D]` and return `[B, S, N, Dv]`."""
    # A model made from a patched model's config comes here without a patch of its own.
    fallback = getattr(module, "ropewalk_fallback", None) or Fallback(type(module), "sdpa", set())
    if isinstance(attention_mask, MaskPattern):
        attention_mask = attention_mask.as_edited()
    if isinstance(attention_mask, MaskPattern):
        pattern = attention_mask
    else:
        fallback.check_mask(module, attention_mask, arguments)
        pattern = _pattern_for(attention_mask, fallback.is_causal(module, arguments), query, key)

    keys, given = key.shape[2] if pattern.keys is None else pattern.keys, None
    # Only the maker of a ready mask knows what further keys are, such as DeepSeek-V4's compressed ones.
    foreign = isinstance(attention_mask, Tensor) and keys != query.shape[2]
    if not foreign and (lengths := packed_documents.given_lengths(arguments)) is not None:
        given = pattern.once(
            "given", lambda *parts: packed_documents.given_starts(lengths, query, keys), *lengths
        )
    reason = _refusal(pattern, query, key, given, fallback.options_in(arguments))
    if reason is None and fallback.shows_weights(module):
        reason = "a forward hook may read the weights that eager attention returns"
    if reason is not None:
        visible = None
        if given is not None:
            visible = packed_documents.same_document(
                packed_documents.all_starts(pattern, given), key.shape[2]
            )
            if pattern.chunk_size is not None and pattern.refusal is None:  # `visible` has the right chunks
                attention_mask = MaskPattern({**pattern.request, "mask_function": causal_mask_function})
        return fallback.attend(reason, module, (query, key, value), attention_mask, visible, arguments)

    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    all_values = value
    if keys < key.shape[1]:
        key, value = key[:, :keys], value[:, :keys]
    mask = None if pattern.key_mask is None else pattern.key_mask.to(query.device)
    operands = _Operands(query, key, value, arguments.get("s_aux"), mask)
    layer = _layer(module, operands, pattern.window, pattern.causal, arguments)
    if given is None and pattern.starts is None and pattern.chunk_size is None:
        output = attend_with_sinks(layer, query, key, value, operands.sinks, key_mask=mask)
    else:
        output = _attend_packed(layer, operands, pattern, given)
    if pattern.blocks:
        output = _redo_blocks(
            _layer(module, operands, pattern.window, False, arguments), operands, pattern, output
        )
    if fallback.implementation == "eager" and pattern.keys is not None:
        output = _fill_like_eager(output, operands, all_values)
    return output.contiguous(), None


def _pattern_for(mask: Tensor | None, causal: bool, query: Tensor, key: Tensor) -> MaskPattern:
    queries, slots = query.shape[2], key.shape[2]
    pattern = MaskPattern({"q_length": queries, "kv_length": slots})
    if mask is not None:
        pattern.refusal = f"it was given a ready {mask.dim()}-D mask"
    elif causal and queries > 1:
        pattern.causal, pattern.keys = True, queries  # as in SDPA, any further slots are unused
    return pattern


def _refusal(
    pattern: MaskPattern, query: Tensor, key: Tensor, given: Tensor | None, options: list[str]
) -> str | None:
    if pattern.refusal is not None:
        return pattern.refusal
    if options:
        return f"it was given {options[0]}"
    if pattern.blocks and (given is not None or pattern.starts is not None):
        return "it has images in packed rows"
    queries, slots = query.shape[2], key.shape[2]
    if slots < queries:
        return "it has more queries than keys"
    shaped = pattern.keys is not None or pattern.key_mask is not None
    if shaped and (queries != pattern.request["q_length"] or slots != pattern.request["kv_length"]):
        return "its mask was made for other queries or keys"
    return None


def _layer(
    module: nn.Module, operands: _Operands, window: int | None, causal: bool, arguments: dict[str, Any]
) -> SlidingWindowAttention:
    return (SlidingWindowAttention if torch.compiler.is_compiling() else _shared_layer)(
        operands.query.shape[2],
        operands.query.shape[3],
        window,
        num_kv_heads=operands.key.shape[2],
        scale=arguments.get("scaling"),
        causal=causal,
        softcap=arguments.get("softcap"),
        dropout=(arguments.get("dropout") or 0.0) if module.training else 0.0,
    )


def _attend_packed(
    layer: SlidingWindowAttention, operands: _Operands, pattern: MaskPattern, given: Tensor | None
) -> Tensor:
    """Attend to documents and chunks as packed sequences. With cached keys, each row is one pack."""
    query, key, value, sinks, mask = operands
    batch, queries = query.shape[:2]
    rows = batch if queries == key.shape[1] else 1

    def cu_seqlens_of(given: Tensor | None) -> list[Tensor]:
        starts = packed_documents.all_starts(pattern, given).expand(batch, -1)
        return [packed_documents.to_cu_seqlens(part) for part in starts.split(rows)]

    outputs = []
    for index, cu_seqlens in enumerate(pattern.once("cu_seqlens", cu_seqlens_of, given)):
        part = slice(index * rows, (index + 1) * rows)
        q, k, v = (x[part].flatten(0, 1) for x in (query, key, value))
        real = None if mask is None else mask[part].flatten()
        outputs.append(
            attend_with_sinks(layer, q, k, v, sinks, key_mask=real, cu_seqlens=cu_seqlens.to(q.device))
        )
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).unflatten(0, (batch, queries))


def _redo_blocks(
    layer: SlidingWindowAttention, operands: _Operands, pattern: MaskPattern, output: Tensor
) -> Tensor:
    """Attend an image's tokens again, through a two-sided `layer` over the keys up to its end."""
    query, key, value, sinks, mask = operands
    output, first = output.clone(), key.shape[1] - query.shape[1]
    for index, start, end in pattern.blocks:
        row = slice(index, index + 1)
        own, seen = (row, slice(start - first, end - first)), (row, slice(end))
        real = None if mask is None else mask[seen]
        output[own] = attend_with_sinks(layer, query[own], key[seen], value[seen], sinks, key_mask=real)
    return output


def _fill_like_eager(output: Tensor, operands: _Operands, all_values: Tensor) -> Tensor:
    """Give padding that sees no key the mean of all values, as `eager` does, instead of zeros.

    A recurrent layer, as in RecurrentGemma, may carry that on to real tokens.
    """
    queries, heads = output.shape[1:3]
    if operands.key_mask is None or operands.sinks is not None or queries == 1:
        return output
    seeing = operands.key_mask[:, -queries:, None, None] | output.any(dim=-1, keepdim=True)
    mean = all_values.mean(dim=1, keepdim=True).repeat_interleave(heads // all_values.shape[2], dim=2)
    return output.where(seeing, mean.to(output.dtype))
