"""A transformers Mistral with random weights, patched against unpatched with SDPA, in float32."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import Row, agree, best_times, peak_bytes, race
from layers.hf import patch

LAYERS = 2


def _twins(window: int) -> tuple[Any, Any]:
    config = AutoConfig.for_model(
        "mistral", hidden_size=1024, num_attention_heads=8, num_key_value_heads=2, intermediate_size=2816,
        num_hidden_layers=LAYERS, vocab_size=1024, sliding_window=window,
    )  # fmt: skip
    original = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval()
    # Both read the same memory, so that only the patch sets them apart.
    same_weights = {id(weight): weight for weight in original.parameters()}
    return patch(copy.deepcopy(original, same_weights)), original


def _prefill(model: Any, tokens: Tensor) -> Any:
    return model(tokens, logits_to_keep=1)


def rows() -> Iterator[Row]:
    ours, theirs = _twins(512)
    tokens = torch.randint(1024, (1, 16_384))
    agree(_prefill(ours, tokens).logits, _prefill(theirs, tokens).logits)
    times = best_times(lambda: _prefill(ours, tokens), lambda: _prefill(theirs, tokens), rounds=2)
    yield race("Patched Mistral, window 512: prefill 16,384 tokens", times[0], "unpatched", times[1], 2.5)
    whole, half = (
        peak_bytes(lambda: _prefill(ours, tokens)),
        peak_bytes(lambda: _prefill(ours, tokens[:, :8192])),
    )
    yield Row(
        "Its peak memory",
        f"{whole / 2**20:.0f} MiB",
        f"ours at 8,192 tokens: {half / 2**20:.0f} MiB",
        whole / half,
        2.2,
        at_most=True,
    )
    times = best_times(
        lambda: _prefill(ours, tokens[:, :16]), lambda: _prefill(theirs, tokens[:, :16]), rounds=400
    )
    yield race("Patched Mistral, window 512: prefill 16 tokens", times[0], "unpatched", times[1], 1)

    ours, theirs = _twins(4096)
    caches, token = [_prefill(model, tokens[:, :4200]).cache for model in (ours, theirs)], tokens[:, :1]
    agree(ours(token, cache=caches[0]).logits, theirs(token, cache=caches[1]).logits)
    times = best_times(
        lambda: ours(token, cache=caches[0]), lambda: theirs(token, cache=caches[1]), rounds=4, repeats=50
    )
    yield race("Patched Mistral: decode with a full window of 4,096", times[0], "unpatched", times[1], 1)
