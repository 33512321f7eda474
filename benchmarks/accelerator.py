"""Times batches and contexts large enough for an accelerator, in bfloat16. On a CPU there are no rows."""

import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import models
from benchmarks.measure import Row, agree, best_times, race
from layers import PagedKV, SlidingWindowAttention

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


def _model() -> Iterator[Row]:
    config = AutoConfig.for_model("qwen3", **_QWEN3_SMALLEST)
    peer: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        model = models.load(folder, device=torch.get_default_device())
    prompt = torch.randint(config.vocab_size, (1, 4096))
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
