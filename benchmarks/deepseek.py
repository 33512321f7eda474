"""Times latent attention at DeepSeek-V2-Lite's sizes, and an expert layer at Qwen3-30B-A3B's, in float32."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, DynamicCache
from transformers.models.deepseek_v2.modeling_deepseek_v2 import (
    DeepseekV2Attention,
    DeepseekV2RotaryEmbedding,
)
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from benchmarks.measure import Row, agree, best_times, race
from layers import KVCache, LatentAttention, MixtureOfExperts


def rows() -> Iterator[Row]:
    yield from _latent_attention()
    yield _experts()


def _latent_attention() -> Iterator[Row]:
    config: Any = AutoConfig.for_model(
        "deepseek_v2", hidden_size=2048, num_attention_heads=16, q_lora_rank=None, attn_implementation="sdpa"
    )
    peer, peer_rotary = DeepseekV2Attention(config, 0).eval(), DeepseekV2RotaryEmbedding(config)
    layer = LatentAttention.from_config(config, 0)
    layer.load_state_dict(peer.state_dict())
    prompt, token = torch.randn(1, 4096, 2048), torch.randn(1, 1, 2048)

    def ours(hidden: Tensor, cache: KVCache) -> Tensor:
        return layer(hidden, cache=cache)

    def theirs(hidden: Tensor, cache: DynamicCache) -> Tensor:
        positions = cache.get_seq_length() + torch.arange(hidden.shape[1])[None]
        return peer(hidden, cache=cache, position_embeddings=peer_rotary(hidden, positions))[0]

    cache, peer_cache = layer.new_cache(), DynamicCache()
    for hidden in (prompt, token):
        agree(ours(hidden, cache), theirs(hidden, peer_cache))
    weights = sum(parameter.numel() for parameter in layer.parameters())
    times = best_times(lambda: ours(token, cache), lambda: theirs(token, peer_cache), rounds=20)
    moved = 4 * (weights + 4096 * 576)
    yield race(
        "Decode one V2-Lite attention layer at 4,096 tokens",
        times[0],
        "transformers",
        times[1],
        20,
        moved=moved,
    )
    times = best_times(
        lambda: ours(prompt, layer.new_cache()), lambda: theirs(prompt, DynamicCache()), rounds=2
    )
    flops = 2 * 4096 * (weights + 16 * 2048 * 320)
    yield race("Prefill that layer with 4,096 tokens", times[0], "transformers", times[1], 1, flops=flops)


def _experts() -> Row:
    config: Any = AutoConfig.for_model("qwen3_moe", norm_topk_prob=True)  # its defaults are these sizes
    peer = Qwen3MoeSparseMoeBlock(config)
    for parameter in peer.state_dict().values():
        parameter.uniform_(-0.03, 0.03)
    layer = MixtureOfExperts.from_config(config, 0, device="meta")
    layer.load_state_dict(peer.state_dict(), assign=True)
    tokens = cycle(torch.randn(97, 1, 1, 2048))  # new experts every step, so that none is still in a cache

    def theirs(implementation: str, token: Tensor) -> Tensor:
        config._experts_implementation = implementation
        return peer(token)

    token = next(tokens)
    agree(layer(token), theirs("eager", token))
    ours, *peers = best_times(
        lambda: layer(next(tokens)),
        lambda: theirs("eager", next(tokens)),
        lambda: theirs("grouped_mm", next(tokens)),
        repeats=8,
    )
    return race(
        "Decode one Qwen3-30B-A3B expert layer",
        ours,
        "transformers",
        min(peers),
        1,
        moved=8 * 3 * 768 * 2048 * 4,
    )
