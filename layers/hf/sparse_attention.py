"""These adapters give the attention of DeepSeek-V3.2, Qwen4 and DeepSeek-V4 to our `SparseAttention`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from layers import backends
from layers._support.torch_state import PLAIN_TYPES, has_hooks
from layers.attention.sparse import SparseAttention
from layers.backends.ops import HeadMatrices, HeadProductCall, Keys
from layers.hf import masked_blocks
from layers.hf.attention import attend
from layers.hf.classes import own_class
from layers.hf.configs import IMPLEMENTATION
from layers.hf.indexers import places_of
from layers.hf.linear import Linear
from layers.hf.mask import MaskPattern
from layers.hf.stand_ins import Adapter, CacheTap, StandIn, by_name, run_own
from layers.hf.token_counts import TokenCounts

# For a name with "flash" in it, transformers passes the indexer's choice on and builds no mask from it.
_BY_INDICES = "ropewalk_flash_indices"
_NO_SINK = -1e30  # takes no weight from any key, and spares padding that sees none a NaN

AttentionInterface.register(_BY_INDICES, lambda module, *args, **kwargs: module.attend(*args, **kwargs))

_shared_layer = functools.lru_cache(maxsize=64)(SparseAttention)


def _is_ours(module: Any, arguments: dict[str, Any]) -> bool:
    """Tell whether we take this call. Any other reaches `attend` with a dense mask, which warns of it."""
    fallback = getattr(module, "ropewalk_fallback", None)
    return (
        fallback is not None
        and module.config._attn_implementation == IMPLEMENTATION
        and not fallback.options_in(arguments)
        and not fallback.shows_weights(module)
    )


def _run_with(module: Any, arguments: dict[str, Any], function: Callable[..., Any], **members: Any) -> Any:
    """Run the module's own `forward`, with `function` as its attention."""
    config = StandIn(module.config, _attn_implementation=_BY_INDICES)
    return run_own(module, arguments, config=config, attend=function, **members)


def _asking_for_ours(indexer: nn.Module | None) -> Any:
    return None if indexer is None else functools.partial(indexer, ropewalk=True)


def _layer(query: Tensor, keys: Keys, options: dict[str, Any], **more: int) -> SparseAttention:
    heads = query.shape[2], keys.key.shape[2]
    return _shared_layer(*heads, options["scaling"], dropout=options["dropout"], **more)


class IndexedAdapter(Adapter):
    """This is for attention over the tokens that an indexer chooses, whether or not they are latents."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_ours(self, arguments := by_name(self, args, kwargs)):
            return own_class(self).forward(self, *args, **kwargs)
        members = {"indexer": _asking_for_ours(self.indexer)}  # type: ignore[arg-type]
        if latent := _can_absorb(self):
            members["expand_kv"] = lambda *parts: parts
        function = functools.partial(_attend_to_chosen, self, arguments["attention_mask"], latent)
        return _run_with(self, arguments, function, **members)


def _can_absorb(module: Any) -> bool:
    """Absorbing reads the weight instead of calling its module, which a hook or an adapter would miss."""
    linear: Any = getattr(module, "kv_b_proj", None)
    return (
        type(linear) in (nn.Linear, Linear)
        and linear.bias is None
        and type(linear.weight) in PLAIN_TYPES
        and not has_hooks(linear)
        and "forward" not in vars(linear)
        and "expand_kv" not in vars(module)
    )


def _attend_to_chosen(
    module: Any, counted: Tensor, latent: bool, query: Tensor, key: Tensor, value: Tensor, mask: None, *,
    indices: Tensor, **options: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """Take `[B, N, S, D]` and return `[B, S, N, Dv]`. If `latent`, `key` and `value` are its two parts."""
    (batch, heads, queries, _), slots = query.shape, key.shape[2]
    counts, indices = TokenCounts(counted.to(query.device), queries), indices.to(query.device)
    # While the budget covers every token, dense attention gives the same and shares its keys among queries.
    if queries > 1 and torch.equal((indices >= 0).sum(dim=2), counts.visible()):
        key, value = module.expand_kv(key, value) if latent else (key, value)
        return attend(module, query, key, value, counts.causal_pattern(slots), **options)

    sinks = options.get("s_aux")
    # One query has no block to share its keys with.
    masked = queries > 1 and masked_blocks.is_cheaper(slots, indices, query, key, value, sinks)
    if masked and latent:  # every key is scored, and an expanded one is the shorter
        (key, value), latent = module.expand_kv(key, value), False
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if latent:
        weight, nope, rank = module.kv_b_proj.weight, module.qk_nope_head_dim, key.shape[3]
        to_keys = HeadMatrices(weight, 0, nope, False)
        absorbed = backends.run(HeadProductCall(query[..., :nope], to_keys), None)
        query, key = torch.cat((absorbed, query[..., nope:]), dim=-1), torch.cat((key, value), dim=-1)
        value = key[..., :rank]
    sinks = query.new_full((heads,), _NO_SINK, dtype=torch.float32) if sinks is None else sinks
    # The indices already leave out padding, later tokens and other documents.
    keys, places = Keys(key, value), places_of(counts.seen.new_full((batch, queries), slots), slots)
    layer = _layer(query, keys, options)
    call = layer.call(query, keys, places, indices, sinks=sinks)
    output = (masked_blocks.attend if masked else layer)(call)
    if latent:
        to_values = HeadMatrices(weight, nope, module.v_head_dim, True)
        output = backends.run(HeadProductCall(output, to_values), None)
    return output, None


class CompressorAdapter(Adapter):
    def forward(self, *args: Any, ropewalk: bool = False, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        """With `ropewalk`, return the indexer's choice in place of a mask, or None for all groups."""
        if not ropewalk:
            return own_class(self).forward(self, *args, **kwargs)
        arguments, indexer = by_name(self, args, kwargs), _asking_for_ours(self.indexer)  # type: ignore[arg-type]
        tap = CacheTap(arguments.get("cache"), lambda keys: keys[:, :0])  # so that its mask is empty
        run_own(self, arguments | {"cache": tap}, indexer=None)
        return tap.keys[:, None], None if indexer is None else indexer(*args, **kwargs)


class CompressedAdapter(Adapter):
    """This is for a layer of DeepSeek-V4 that has a window and compressed keys."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_ours(self, arguments := by_name(self, args, kwargs)):
            return own_class(self).forward(self, *args, **kwargs)
        masks, hidden = arguments["attention_mask"], arguments["hidden_states"]
        if not _is_a_window(masks["sliding_attention"]):
            return own_class(self).forward(self, *args, **kwargs)
        call = _CompressedCall(self.compressor, masks["sliding_attention"], masks["compression"])
        # The module joins the window's mask to that of the compressed keys. Both are empty here.
        empty = {**masks, "sliding_attention": hidden.new_empty(len(hidden), 1, hidden.shape[1], 0)}
        return _run_with(self, arguments | {"attention_mask": empty}, call.attend, compressor=call.compress)


def _is_a_window(mask: object) -> bool:
    return (
        isinstance(mask, MaskPattern)
        and mask.as_edited() is mask
        and mask.refusal is None
        and (mask.causal or mask.shape[2] == 1)
        and mask.starts is None
        and mask.chunk_size is None
        and not mask.blocks
    )


class _CompressedCall:
    """This carries the compressed keys of one call from the compressor to the attention."""

    compressed: tuple[Tensor, Tensor | None]  # the keys, `[B, 1, entries, D]`, and the choice among them

    def __init__(self, compressor: Any, pattern: MaskPattern, counted: Tensor) -> None:
        self.compressor, self.pattern, self.counted = compressor, pattern, counted

    def compress(self, hidden: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        asked = {} if has_hooks(self.compressor) else {"ropewalk": True}
        keys, chosen = self.compressor(hidden, *args, **kwargs, **asked)
        # A hook, or a wrapper around the original `forward`, has the mask that transformers makes.
        if chosen is not None and chosen.dtype == torch.bool:
            chosen = torch.arange(chosen.shape[2], device=chosen.device).where(chosen, -1)
        self.compressed = keys, chosen
        return keys[:, :, :0], hidden.new_empty(*hidden.shape[:2], 0, dtype=torch.bool)

    def attend(self, query: Tensor, key: Tensor, *unused: Tensor, **options: Any) -> tuple[Tensor, None]:
        """Take `[B, N, S, D]` and return `[B, S, N, D]`. The keys are also the values."""
        pattern, (far, chosen), rate = self.pattern, self.compressed, self.compressor.compress_rate
        if pattern.shape != (shape := (len(query), 1, query.shape[2], key.shape[2])):
            raise ValueError(f"the window's mask must be {list(shape)}, got {list(pattern.shape)}")
        query, key = query.transpose(1, 2), key.transpose(1, 2)[:, : pattern.keys]
        far = far.transpose(1, 2).to(key.dtype)
        near = Keys(key, key, None if pattern.key_mask is None else pattern.key_mask.to(key.device))
        counts = TokenCounts(self.counted.to(query.device), query.shape[1])
        layer = _layer(query, near, options, window=pattern.window or key.shape[1], rate=rate)
        places = places_of(counts.seen, far.shape[1] * rate)
        call = layer.call(query, Keys(far, far), places, chosen, near, options["s_aux"])
        masked = masked_blocks.is_cheaper(far.shape[1], chosen, query, key, far, call.sinks)
        return (masked_blocks.attend if masked else layer)(call), None
