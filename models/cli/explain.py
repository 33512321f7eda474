"""`--explain` reports the operator that each layer type uses in prefill and decode, and the cache size."""

import contextlib
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from layers import LatentAttention, SlidingWindowAttention, backends
from layers.linear import checked_projection
from layers.operation import Operation
from models.decoder import CausalLM

_SAMPLE_TOKENS = 32


@contextlib.contextmanager
def _watching(model: CausalLM, found: dict[str, str]) -> Iterator[None]:
    def on_attention(layer: Any, args: Any, kwargs: Any) -> None:
        found[f"attention ({layer.extra_repr()})"] = layer.explain(*args, **kwargs)

    def on_operation(operation: Any, args: Any) -> None:
        found[operation.title] = operation.explain(*args)

    def on_block(block: Any, args: Any, kwargs: Any) -> None:
        hidden, angles = args[0], kwargs["positions"]
        rotary, attention = angles.rotary, block.attention
        key_heads = 1 if isinstance(block, LatentAttention) else attention.num_kv_heads
        query, key = (
            hidden.new_empty(*hidden.shape[:2], n, rotary.head_size) for n in (attention.num_heads, key_heads)
        )
        found[f"rotary ({type(rotary).__name__}, {rotary.extra_repr()})"] = angles.explain(query, key)
        linear = block.o_proj if hasattr(block, "o_proj") else block.o_b_proj
        projection = checked_projection(hidden.new_empty(*hidden.shape[:2], linear.in_features), [linear])
        stored = getattr(linear.weight, "code", linear.weight.dtype)
        found[f"linear ({stored} weights, {hidden.dtype} activations)"] = backends.explain(
            projection, linear.backend
        )

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, SlidingWindowAttention):
                hooks.enter_context(module.register_forward_pre_hook(on_attention, with_kwargs=True))
            elif isinstance(module, Operation):
                hooks.enter_context(module.register_forward_pre_hook(on_operation))
        blocks = (
            layer.get_submodule("self_attn") for layer in model.model.layers if hasattr(layer, "self_attn")
        )
        if (block := next(blocks, None)) is not None:
            hooks.enter_context(block.register_forward_pre_hook(on_block, with_kwargs=True))
        yield


@torch.no_grad()
def explain(model: CausalLM, tokens: int) -> str:
    """Run a short sample to see the real calls. The cache size is for one row of `tokens`."""
    lines, cache = [], model.new_cache()
    for phase, length in (("prefill", _SAMPLE_TOKENS), ("decode", 1)):
        found: dict[str, str] = {}
        with _watching(model, found):
            model(
                torch.zeros(1, length, dtype=torch.long, device=model.device), cache=cache, logits_to_keep=1
            )
        lines += [f"{phase}:", *(textwrap.indent(f"{layer}: {text}", "  ") for layer, text in found.items())]
    size = cache.manager.nbytes_for(tokens)
    return "\n".join([*lines, f"cache: {size / 2**20:,.1f} MiB for one row of {tokens:,} tokens"])
