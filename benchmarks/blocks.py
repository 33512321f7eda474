"""Races one block at a time against transformers' module, in float32 on 4,096 tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.models.deepseek_v2.modeling_deepseek_v2 import (
    DeepseekV2Attention,
    DeepseekV2RotaryEmbedding,
)
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from benchmarks.measure import Row, agree, best_times, peak_bytes, race
from layers import (
    CompressedAttention,
    GatedDeltaNet,
    LatentAttention,
    MixtureOfExperts,
    SparseLatentAttention,
)
from layers.backends.cuda import kernels

_TOKENS = 4096


def rows() -> Iterator[Row]:
    yield from _delta_net()
    yield _latent_attention()
    yield _experts()
    yield from _experts_on_the_host()
    yield from _sparse_memory()


def _training(module: nn.Module, forward: Callable[[Tensor], Tensor], hidden: Tensor) -> Callable[[], Tensor]:
    """Return a forward and backward pass, which gives the gradient of `hidden`."""

    @torch.enable_grad()
    def step() -> Tensor:
        leaf = hidden.detach().requires_grad_()
        return torch.autograd.grad(forward(leaf), [leaf, *module.parameters()], hidden, allow_unused=True)[0]

    return step


def _best(ours: Callable[[], Tensor], *peers: Callable[[], Tensor]) -> tuple[float, float]:
    agree(ours(), peers[0]())
    own, *others = best_times(ours, *peers, rounds=2)
    return own, min(others)


def _delta_net() -> Iterator[Row]:
    config: Any = AutoConfig.for_model(
        "qwen3_5_text", hidden_size=1024, linear_num_key_heads=16, linear_num_value_heads=16,
        linear_key_head_dim=128, linear_value_head_dim=128,
    )  # fmt: skip
    block, peer = GatedDeltaNet.from_config(config, 0), Qwen3_5GatedDeltaNet(config, 0)
    block.load_state_dict(peer.state_dict())
    hidden, work = torch.randn(1, _TOKENS, 1024), "GatedDeltaNet at Qwen3.5-0.8B's sizes"
    ours, theirs = _best(lambda: block(hidden), lambda: peer(hidden))
    yield race(f"{work}: forward", ours, "transformers", theirs, 2.5)
    ours, theirs = _best(_training(block, block, hidden), _training(peer, peer, hidden))
    yield race(f"{work}: forward and backward", ours, "transformers", theirs, 3)


def _latent_attention() -> Row:
    config: Any = AutoConfig.for_model(
        "deepseek_v2", hidden_size=2048, num_attention_heads=16, q_lora_rank=None, attn_implementation="sdpa"
    )
    block, peer = LatentAttention.from_config(config, 0), DeepseekV2Attention(config, 0)
    block.load_state_dict(peer.state_dict())
    hidden = torch.randn(1, _TOKENS, 2048)
    angles = DeepseekV2RotaryEmbedding(config)(hidden, torch.arange(_TOKENS)[None])
    ours, theirs = _best(
        _training(block, block, hidden),
        _training(peer, lambda x: peer(x, position_embeddings=angles)[0], hidden),
    )
    return race("LatentAttention at V2-Lite's sizes: forward and backward", ours, "transformers", theirs, 1.5)


def _experts() -> Row:
    config: Any = AutoConfig.for_model(
        "qwen3_moe", hidden_size=1024, num_experts=64, moe_intermediate_size=256, num_experts_per_tok=8
    )
    block, peer = MixtureOfExperts.from_config(config, 0), Qwen3MoeSparseMoeBlock(config)
    for parameter in peer.state_dict().values():
        parameter.uniform_(-0.03, 0.03)
    block.load_state_dict(peer.state_dict())
    hidden = torch.randn(1, _TOKENS, 1024)
    config._experts_implementation = "grouped_mm"  # its default, and faster here than "eager"
    ours, theirs = _best(_training(block, block, hidden), _training(peer, peer, hidden))
    work = "MixtureOfExperts, top 8 of 64 experts of 256: forward and backward"
    return race(work, ours, "transformers", theirs, 1)


def _experts_on_the_host() -> Iterator[Row]:
    """Time the Python of a decode step on CUDA. The launches are left out, and the tensors are tiny."""
    if torch.get_default_device().type != "cpu":
        return
    blocks, token = [MixtureOfExperts(32, 32, n, 8, backend="cuda") for n in (128, 512)], torch.randn(1, 32)
    with mock.patch.multiple(kernels, product_refusal=lambda x: None, launch=lambda *x: None):
        few, many = best_times(*(partial(block, token) for block in blocks), repeats=100)
    work = "MixtureOfExperts: the host's share of a decode step on CUDA"
    yield race(f"{work}, 128 experts", few, "a budget", 2e-4, 1, at_most=True)
    yield race(f"{work}, 512 experts", many, "128 experts", few, 1.1, at_most=True)


def _sparse_memory() -> Iterator[Row]:
    def peak(block: Any, tokens: int) -> float:
        hidden = torch.randn(1, tokens, 512)
        return peak_bytes(_training(block, lambda x: block(x) + block.indexer_loss(x), hidden))

    for block in (
        SparseLatentAttention(512, 8, kv_lora_rank=128, top_k=256),
        CompressedAttention(512, 8, window=128, compress_rate=4, top_k=128),
    ):
        peak(block, 512)  # so that neither figure holds what the first call sets up
        short, long = peak(block, _TOKENS), peak(block, 2 * _TOKENS)
        work = f"{type(block).__name__} with its indexer's loss: peak memory of training on 8,192 tokens"
        peer = f"ours at 4,096 tokens: {short / 2**20:.0f} MiB"
        yield Row(work, f"{long / 2**20:.0f} MiB", peer, long / short, 2.2, at_most=True)
