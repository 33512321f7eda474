"""Times transformers models, patched against unpatched with SDPA.

A Mistral with random weights in float32 shows the attention, and SmolLM2 in bfloat16 the linear layers.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import Row, agree, best_times, peak_bytes, race, seconds_of
from benchmarks.perplexity import reference_tokens
from layers.backends.cpu.linear import HAS_BFLOAT16_UNITS
from layers.hf import patch
from models.cli.arguments import DEFAULT_MODEL

LAYERS = 2


def _twins(window: int) -> tuple[Any, Any]:
    config = AutoConfig.for_model(
        "mistral", hidden_size=1024, num_attention_heads=8, num_key_value_heads=2, intermediate_size=2816,
        num_hidden_layers=LAYERS, vocab_size=1024, sliding_window=window,
    )  # fmt: skip
    return _with_patched(AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").eval())


def _with_patched(original: Any, linear: bool = False) -> tuple[Any, Any]:
    # Both read the same memory, so that only the patch sets them apart.
    same_weights = {id(weight): weight for weight in original.parameters()}
    return patch(copy.deepcopy(original, same_weights), linear=linear), original


def _prefill(model: Any, tokens: Tensor) -> Any:
    return model(tokens, logits_to_keep=1)


def rows() -> Iterator[Row]:
    yield from _attention_rows()
    if torch.get_default_device().type == "cpu":
        yield from _linear_rows()


def _attention_rows() -> Iterator[Row]:
    ours, theirs = _twins(512)
    tokens = torch.randint(1024, (1, 16_384))
    outputs = []
    slow = seconds_of(lambda: outputs.append(_prefill(theirs, tokens).logits))  # once, since it takes so long
    whole, half = (peak_bytes(partial(_prefill, ours, tokens[:, :count])) for count in (16_384, 8192))
    seconds = seconds_of(lambda: outputs.append(_prefill(ours, tokens).logits))
    agree(outputs[1], outputs[0])
    yield race("Patched Mistral, window 512: prefill 16,384 tokens", seconds, "unpatched", slow, 2.5)
    yield Row(
        "Its peak memory",
        f"{whole / 2**20:.0f} MiB",
        f"ours at 8,192 tokens: {half / 2**20:.0f} MiB",
        whole / half,
        2.2,
        at_most=True,
    )
    times = best_times(
        lambda: _prefill(ours, tokens[:, :16]), lambda: _prefill(theirs, tokens[:, :16]), rounds=150
    )
    yield race("Patched Mistral, window 512: prefill 16 tokens", times[0], "unpatched", times[1], 1)

    ours, theirs = _twins(4096)
    times = _decode_times(ours, theirs, tokens[:, :4200], repeats=50)
    yield race("Patched Mistral: decode with a full window of 4,096", times[0], "unpatched", times[1], 1)


def _linear_rows() -> Iterator[Row]:
    ours, theirs = _with_patched(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL), linear=True)
    tokens = torch.tensor([reference_tokens(256)])
    agree(_prefill(ours, tokens).logits, _prefill(theirs, tokens).logits)
    times = best_times(lambda: _prefill(ours, tokens), lambda: _prefill(theirs, tokens), rounds=2)
    # With bfloat16 units, both sides multiply in PyTorch.
    work, target = "SmolLM2-135M in bfloat16, `linear=True`", None if HAS_BFLOAT16_UNITS else 5
    yield race(f"{work}: prefill 256 tokens", times[0], "unpatched", times[1], target)
    times = _decode_times(ours, theirs, tokens, repeats=10)
    yield race(f"{work}: decode", times[0], "unpatched", times[1], 1)


def _decode_times(ours: Any, theirs: Any, prompt: Tensor, repeats: int) -> list[float]:
    steps = []
    for model in (ours, theirs):
        name, cache = list(_prefill(model, prompt).items())[-1]  # transformers has renamed it
        steps.append(partial(model, prompt[:, :1], **{name: cache}))
    agree(*(step().logits for step in steps))
    return best_times(*steps, rounds=4, repeats=repeats)
