"""Times attention's forward and backward passes together, in float32."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel

from benchmarks.attention import sdpa
from benchmarks.measure import Row, agree, best_times, race
from layers import SlidingWindowAttention
from layers.hf import patch

TrainingStep = Callable[[], Sequence[Tensor]]
_WINDOW, _BLOCK = 512, 256
_FLOPS = 14 * 8 * 128  # for a query and a key: two products forward and five backward, in each head


def _step(forward: Callable[[], Tensor], leaves: Sequence[Tensor], gradient: Tensor) -> TrainingStep:
    return torch.enable_grad()(lambda: torch.autograd.grad(forward(), leaves, gradient))


def _inputs(*tokens: int, heads: int = 8) -> tuple[list[Tensor], Tensor]:
    """Draw a query, a key and a value, and the gradient of the output."""
    tensors = [torch.randn(*tokens, count, 128, requires_grad=True) for count in (heads, 2, 2)]
    return tensors, torch.randn(*tokens, heads, 128)


def _times(ours: TrainingStep, theirs: TrainingStep) -> list[float]:
    for pair in zip(ours(), theirs(), strict=True):
        agree(*pair)
    return best_times(ours, theirs, rounds=3)


def _blocked_sdpa(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each tensor is split once, since the gradient of a slice would be as large as the whole."""
    band = torch.ones(_BLOCK, _WINDOW + _BLOCK, dtype=torch.bool).tril(_WINDOW).triu(1)
    queries, keys, values = (x.split(_BLOCK, dim=1) for x in (query, key, value))
    outputs = []
    for number, block in enumerate(queries):
        reach = slice(max(0, number - _WINDOW // _BLOCK), number + 1)
        key, value = torch.cat(keys[reach], dim=1), torch.cat(values[reach], dim=1)
        outputs.append(sdpa(block, key, value, band[:, -key.shape[1] :]))
    return torch.cat(outputs, dim=1)


def rows() -> Iterator[Row]:
    yield from _layer()
    yield from _patched()
    yield from _packed()


def _layer() -> Iterator[Row]:
    for tokens, window, name, peer, target in (
        (2048, None, "causal SDPA", partial(sdpa, mask=None, causal=True), 1.25),
        (8192, _WINDOW, f"SDPA over blocks of {_BLOCK} queries", _blocked_sdpa, 1.4),
    ):
        layer, (tensors, gradient) = (
            SlidingWindowAttention(8, 128, window, num_kv_heads=2),
            _inputs(1, tokens),
        )
        ours, theirs = _times(*(_step(partial(run, *tensors), tensors, gradient) for run in (layer, peer)))
        work = f"Train {tokens:,} tokens, {f'window {window}' if window else 'no window'}, 8 / 2 heads of 128"
        pairs = sum(min(position + 1, window or tokens) for position in range(tokens))
        yield race(work, ours, name, theirs, target, flops=_FLOPS * pairs)


def _patched() -> Iterator[Row]:
    config = AutoConfig.for_model(
        "llama", hidden_size=576, num_attention_heads=9, num_key_value_heads=3, intermediate_size=1536,
        num_hidden_layers=1, vocab_size=1024, max_position_embeddings=8192, use_cache=False,
    )  # fmt: skip
    original = AutoModel.from_config(config, attn_implementation="sdpa")
    models = patch(copy.deepcopy(original)), original
    tokens, gradient = torch.randint(1024, (1, 4096)), torch.randn(1, 4096, 576)

    def step(model: Any, positions: Tensor) -> TrainingStep:
        return _step(lambda: model(tokens, position_ids=positions)[0], list(model.parameters()), gradient)

    for work, longest, target in (
        ("Train one patched layer of SmolLM2-135M's sizes, 4,096 tokens", 4096, 1.15),
        ("The same as 8 packed documents", 512, 2.8),
    ):
        ours, theirs = _times(*(step(model, torch.arange(4096)[None] % longest) for model in models))
        yield race(work, ours, "unpatched", theirs, target)


def _packed() -> Iterator[Row]:
    def step(layer: SlidingWindowAttention, tokens: int) -> TrainingStep:
        (tensors, gradient), cu_seqlens = _inputs(tokens, heads=32), torch.arange(0, tokens + 1, 128)
        return _step(lambda: layer(*tensors, cu_seqlens=cu_seqlens), tensors, gradient)

    for backend in (None, "reference"):
        for name, window, keep_first in (("no window", None, 0), ("window 64, 4 kept tokens", 64, 4)):
            layer = SlidingWindowAttention(
                32, 128, window, num_kv_heads=2, keep_first=keep_first, backend=backend
            )
            long, short = best_times(step(layer, 20_480), step(layer, 2048), rounds=2)
            work = (
                f"Train 20,480 tokens packed by 128, {name}, 32 / 2 heads{', reference' if backend else ''}"
            )
            yield race(work, long, "ours at 2,048 tokens", short, 11, at_most=True)
