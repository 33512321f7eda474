"""Times batches and contexts large enough for an accelerator, in bfloat16. On a CPU there are no rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import models
from benchmarks.families import loaded
from benchmarks.measure import Row, agree, best_times, race
from layers import GatedDeltaNet, MixtureOfExperts, PagedKV, SlidingWindowAttention
from layers.backends.cuda import delta
from layers.linear import Linear
from layers.quantization.quantize import from_blocks, rounded
from layers.quantization.tensor import expanded
from models.loading.placement import stack_experts

_PAGE_SIZE = 16
_QWEN3_SMALLEST = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True,
}  # fmt: skip


def rows() -> Iterator[Row]:
    if torch.get_default_device().type == "cpu":
        return
    yield _paged_decode(1, 131_072, 32, 8, 128, 128)
    yield _paged_decode(64, 4096, 32, 8, 128, 128)
    yield _paged_decode(64, 4096, 16, 1, 576, 512)
    yield _prefill(32, 8, 128, 128, 1024)
    yield _prefill(16, 16, 192, 128, None)
    yield from _products()
    yield from _experts()
    yield from _delta_rule()
    yield from _model()


def _paged_decode(batch: int, tokens: int, heads: int, kv_heads: int, size: int, value_size: int) -> Row:
    """Ours reads shuffled pages, and the peer gets the same keys in order. Latents hold their own values."""
    layer = SlidingWindowAttention(heads, size, num_kv_heads=kv_heads)
    query = torch.randn(batch, 1, heads, size, dtype=torch.bfloat16)
    key = torch.randn(batch * tokens // _PAGE_SIZE, _PAGE_SIZE, kv_heads, size, dtype=torch.bfloat16)
    value = torch.randn_like(key) if value_size == size else key[..., :value_size]
    table = torch.randperm(len(key), dtype=torch.int32).view(batch, -1)
    cache = PagedKV(key, value, table, torch.full((batch,), tokens))
    keys, values = (pages[table].flatten(1, 2).transpose(1, 2).contiguous() for pages in (key, value))

    def peer() -> Tensor:
        return F.scaled_dot_product_attention(query.view(batch, kv_heads, -1, size), keys, values)

    ours = partial(layer, query, None, None, cache=cache)
    agree(ours(), peer().reshape(batch, 1, heads, -1))
    times = best_times(ours, peer, repeats=50)
    work = (
        f"Decode {batch} of {tokens:,} tokens in pages of {_PAGE_SIZE}, {heads} / {kv_heads} heads of {size}"
    )
    moved = key.nbytes * (2 if value_size == size else 1)
    return race(work, times[0], "SDPA over contiguous keys", times[1], None, moved=moved)


def _prefill(heads: int, kv_heads: int, size: int, value_size: int, window: int | None) -> Row:
    tokens, layer = 16_384, SlidingWindowAttention(heads, size, window, num_kv_heads=kv_heads)
    shapes = (heads, size), (kv_heads, size), (kv_heads, value_size)
    tensors = [torch.randn(1, tokens, *shape, dtype=torch.bfloat16) for shape in shapes]
    query, key, value = (x.transpose(1, 2) for x in tensors)
    peer = partial(
        F.scaled_dot_product_attention, query, key, value, is_causal=True, enable_gqa=heads != kv_heads
    )
    agree(layer(*tensors)[:, :window], peer().transpose(1, 2)[:, :window])
    times = best_times(partial(layer, *tensors), peer, rounds=3)
    work = (
        f"Prefill {tokens:,} tokens, {heads} / {kv_heads} heads of {size} and {value_size}, window {window}"
    )
    return race(work, times[0], "causal SDPA", times[1], None)


def _small(weight: Tensor, code: str) -> Tensor:
    """Round a weight as `quantize=` does, or for "fp8" in blocks of 128 by 128, as DeepSeek publishes it."""
    if code != "fp8":
        return nn.Parameter(rounded(weight, code), requires_grad=False)
    scales = torch.full([size // 128 for size in weight.shape], 2.0**-12)
    codes = (weight * 2**12).to(torch.float8_e4m3fn).view(torch.uint8)
    return nn.Parameter(from_blocks(code, codes, scales, None, (128, 128), weight.shape[1]), False)


def _products() -> Iterator[Row]:
    layer = Linear(7168, 18_432)
    whole = layer.weight.detach().bfloat16()
    for code in ("fp8", "int8", "int4"):
        layer.weight = _small(whole, code)
        values = expanded(layer.weight, torch.bfloat16)
        for tokens in (1, 16, 4096):
            x = torch.randn(tokens, 7168, dtype=torch.bfloat16)
            agree(layer(x), F.linear(x, values))
            times = best_times(partial(layer, x), partial(F.linear, x, values), rounds=3, repeats=20)
            work = f"Linear layer of DeepSeek-V3's MLP in {code}, {tokens:,} by 7,168 inputs"
            moved = layer.weight.nbytes if tokens <= 16 else 0
            yield race(work, times[0], "cuBLAS in bfloat16", times[1], None, moved=moved)


def _experts() -> Iterator[Row]:
    config: Any = AutoConfig.for_model("qwen3_moe", experts_implementation="grouped_mm")
    peer, block = (
        Qwen3MoeSparseMoeBlock(config).bfloat16(),
        MixtureOfExperts.from_config(config, 0).bfloat16(),
    )
    for weight in peer.parameters():
        weight.uniform_(-0.03, 0.03)
    block.load_state_dict(peer.state_dict())
    stack_experts(block, torch.get_default_device(), None)
    for code in ("bfloat16", "fp8"):
        for linear in block.experts.modules():
            if isinstance(linear, Linear) and code != "bfloat16":
                linear.weight = _small(linear.weight, code)
        for tokens in (1, 64, 4096):
            x = torch.randn(1, tokens, config.hidden_size, dtype=torch.bfloat16)
            times = best_times(partial(block, x), partial(peer, x), rounds=3, repeats=10)
            work = f"Experts of Qwen3-30B-A3B in {code}, {tokens:,} by {config.hidden_size:,} inputs"
            yield race(work, times[0], "transformers with grouped_mm in bfloat16", times[1], None)


def _delta_rule() -> Iterator[Row]:
    if delta.library() is not None:
        block, peer = (
            GatedDeltaNet(2048, 16, backend=name, dtype=torch.bfloat16) for name in (None, "reference")
        )
        x = torch.randn(1, 4096, 2048, dtype=torch.bfloat16)
        times = best_times(partial(block, x), partial(peer, x), rounds=3)
        yield race("GatedDeltaNet with fla-core: 4,096 tokens", times[0], "our reference", times[1], None)


def _model() -> Iterator[Row]:
    config = AutoConfig.for_model("qwen3", **_QWEN3_SMALLEST)
    peer: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model, prompt = loaded(peer), torch.randint(config.vocab_size, (1, 4096))
    times = best_times(
        lambda: model(prompt, cache=model.new_cache(), logits_to_keep=1),
        partial(peer, prompt, logits_to_keep=1),
    )
    yield race("Qwen3 at 0.6B: prefill 4,096 tokens", times[0], "transformers", times[1], None)
    times = best_times(
        partial(models.generate, model, prompt[:, :16].tolist(), max_new_tokens=32, stop_token_ids=()),
        partial(peer.generate, prompt[:, :16], min_new_tokens=32, max_new_tokens=32, do_sample=False),
        rounds=3,
    )
    yield race("Qwen3 at 0.6B: generate 32 tokens", times[0], "transformers", times[1], None)
