"""Races the delta rule and a patched delta layer against transformers' own, in float32 on 2,048 tokens."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from benchmarks.measure import Row, agree, best_times, race
from layers.functional import chunk_gated_delta_rule
from layers.hf import patch

_TOKENS = 2048


def rows() -> Iterator[Row]:
    yield from _function()
    yield _patched_layer()


def _with_backward(
    forward: Callable[[], Tensor], leaves: list[Tensor], gradient: Tensor
) -> Callable[[], Tensor]:
    return torch.enable_grad()(lambda: torch.autograd.grad(forward(), leaves, gradient)[0])


def _race(
    work: str, ours: Callable[[], Tensor], peer: str, theirs: Callable[[], Tensor], target: float
) -> Row:
    agree(ours(), theirs())
    own, other = best_times(ours, theirs, rounds=3)
    return race(work, own, peer, other, target)


def _function() -> Iterator[Row]:
    query, key, value, gradient = (torch.randn(1, _TOKENS, 16, 128) for _ in range(4))
    leaves = [
        x.requires_grad_()
        for x in (query, key, value, -torch.rand(1, _TOKENS, 16), torch.rand(1, _TOKENS, 16))
    ]

    def calling(function: Any) -> Callable[[], Tensor]:
        return lambda: function(*leaves, use_qk_l2norm_in_kernel=True)[0]

    ours, theirs = calling(chunk_gated_delta_rule), calling(torch_chunk_gated_delta_rule)
    work = "Delta rule, 2,048 tokens, 16 heads of 128"
    yield _race(f"{work}: forward", ours, "transformers", theirs, 12)
    ours, theirs = (_with_backward(x, leaves, gradient) for x in (ours, theirs))
    yield _race(f"{work}: forward and backward", ours, "transformers", theirs, 15)


def _patched_layer() -> Row:
    config = AutoConfig.for_model(
        "qwen3_5_text", hidden_size=1024, linear_num_key_heads=16, linear_num_value_heads=16,
        linear_key_head_dim=128, linear_value_head_dim=128, vocab_size=8, intermediate_size=8,
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"],
    )  # fmt: skip
    original, hidden = AutoModel.from_config(config), torch.randn(1, _TOKENS, 1024, requires_grad=True)

    def training(model: Any) -> Callable[[], Tensor]:
        layer = model.layers[0].linear_attn
        return _with_backward(lambda: layer(hidden), [hidden, *layer.parameters()], hidden.detach())

    work = "One patched delta layer of Qwen3.5-0.8B: forward and backward on 2,048 tokens"
    return _race(work, training(patch(copy.deepcopy(original))), "unpatched", training(original), 3)
