"""Times DeepSeek-V4, DeepSeek-V3.2 and Qwen3.5 on random weights, against transformers on the same ones."""

import copy
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, DynamicCache

import models
from benchmarks.measure import Row, agree, best_times, peak_bytes, race, seconds_of
from layers import SparseLatentAttention
from layers.cache.protocol import open_step
from layers.hf import patch
from models.decoder import CausalLM

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_V4 = {
    "vocab_size": 1024, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 8, "head_dim": 128,
    "layer_types": ["sliding_attention", _SPARSE, _HEAVY, _SPARSE], "sliding_window": 128, "index_topk": 256,
    "index_n_heads": 16, "index_head_dim": 64, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128,
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_hash_layers": 0,
}  # fmt: skip
_QWEN3_5_SMALLEST = {
    "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8,
    "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": True,
}  # fmt: skip


def rows() -> Iterator[Row]:
    for model_type, own in (("deepseek_v4", v4), ("deepseek_v32", v32), ("qwen3_5_text", qwen3_5)):
        if model_type in CONFIG_MAPPING:
            yield from own()
        else:
            print(f"this transformers has no {model_type}, so its rows are left out", file=sys.stderr)


def loaded(peer: Any) -> CausalLM:
    """Load the weights of a transformers model into one of our decoders."""
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        return models.load(folder, device=torch.get_default_device())


def v4() -> Iterator[Row]:
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v4", **_V4)).eval()
    model, ids, theirs = loaded(peer), torch.randint(1024, (1, 16_384)), []

    def ours(tokens: int) -> Tensor:
        return model(ids[:, :tokens], cache=model.new_cache(), logits_to_keep=1)

    seconds = seconds_of(lambda: theirs.append(peer(ids[:, :8192], logits_to_keep=1).logits))
    agree(ours(8192), theirs[0])
    (best,) = best_times(partial(ours, 8192), rounds=2)
    yield race("Prefill a small DeepSeek-V4 with 8,192 tokens", best, "transformers", seconds, 20)
    short, long = (peak_bytes(partial(ours, tokens)) for tokens in (8192, 16_384))
    sizes = f"{long / 2**20:.0f} MiB", f"ours, 8,192 tokens: {short / 2**20:.0f} MiB"
    yield Row("Its peak memory for 16,384 tokens", *sizes, long / short, 2.2, at_most=True)

    patched = partial(patch(peer), ids[:, :8192], logits_to_keep=1)
    agree(patched().logits, theirs[0])
    (best,) = best_times(patched, rounds=2)
    yield race("Patched small DeepSeek-V4: prefill 8,192 tokens", best, "unpatched", seconds, 15)


def v32() -> Iterator[Row]:
    """Both caches are filled with the same random entries, since transformers could not prefill this many."""
    from transformers.masking_utils import create_compression_mask
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

    config: Any = AutoConfig.for_model("deepseek_v32", num_hidden_layers=1, attn_implementation="sdpa")
    peer, peer_rotary = (
        modeling.DeepseekV32Attention(config, 0).eval(),
        modeling.DeepseekV32RotaryEmbedding(config),
    )
    layer = SparseLatentAttention.from_config(config, 0, device="meta")
    layer.load_state_dict(peer.state_dict(), assign=True)
    length = 16_384
    latents, keys, token = (
        torch.randn(1, length, 1, 576),
        torch.randn(1, length, 1, 128),
        torch.randn(1, 1, 7168),
    )

    own = layer.new_cache()
    with open_step(own, latents) as step:
        step["kv"].append(latents, latents[..., :512])
        step["indexer"].append(keys, keys)
    cache: Any = DynamicCache(config=config)
    counts = create_compression_mask(config, keys[:, :, 0], None, cache)
    # transformers keeps the first channels of all rotary pairs before the second ones.
    rotated = torch.cat((latents[..., 512::2], latents[..., 513::2]), dim=-1)
    cache.update(latents[..., :512].transpose(1, 2), rotated.transpose(1, 2), 0)
    cache.update_compressed_states(keys[:, :, 0], 0, counts, length)

    def ours() -> Tensor:
        return layer(token, cache=own)

    def theirs() -> Tensor:
        angles = peer_rotary(token, torch.tensor([[cache.get_seq_length()]]))
        return peer(token, angles, create_compression_mask(config, token, None, cache), cache)[0]

    outputs: list[Tensor] = []
    slow = seconds_of(lambda: outputs.append(theirs()))  # once, since it takes seconds
    agree(ours(), outputs[0])
    times = best_times(ours, rounds=10)[0], slow
    moved = 4 * (sum(parameter.numel() for parameter in layer.parameters()) + length * 128 + 2048 * 576)
    yield race(
        "Decode one V3.2 attention layer at 16,384 tokens",
        times[0],
        "transformers",
        times[1],
        20,
        moved=moved,
    )


def qwen3_5() -> Iterator[Row]:
    """The weights are bfloat16, as published. transformers gets the faster of that and float32."""
    config = AutoConfig.for_model("qwen3_5_text", **_QWEN3_5_SMALLEST)
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Drawing every weight would take longer than the measurement.
    noise = torch.randn(2**20 + 7).mul_(0.02).bfloat16()
    weights = {
        name: noise.repeat(x.numel() // 2**20 + 1)[: x.numel()].view(x.shape)
        for name, x in blank.named_parameters()
    }
    peers: list[Any] = [
        type(blank).from_pretrained(None, config=copy.deepcopy(config), state_dict=weights, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    ]
    model, ids = loaded(peers[0]), torch.randint(config.vocab_size, (1, 512))

    def prefill() -> Tensor:
        return model(ids, cache=model.new_cache(), logits_to_keep=1)

    expected = peers[1](ids, logits_to_keep=1).logits
    if ids.is_cpu:
        agree(prefill(), expected)
    # On a processor without bfloat16 units, a whole prefill in that dtype would take a minute.
    faster = min(peers, key=lambda peer: seconds_of(partial(peer.model, ids[:, :48])))
    ours, slow = best_times(prefill, partial(faster, ids, logits_to_keep=1), rounds=2)
    flops = 2 * 512 * sum(parameter.numel() for parameter in model.model.layers.parameters())
    yield race("Qwen3.5 at 0.8B: prefill 512 tokens", ours, "transformers", slow, 2, flops=flops)

    cache, token = model.new_cache(), ids[:, :1]
    model(ids[:, :16], cache=cache)
    steps = [partial(peer, token, cache=peer(ids[:, :16]).cache) for peer in peers]
    ours, *theirs = best_times(partial(model, token, cache=cache), *steps, rounds=4, repeats=3)
    moved = sum(parameter.nbytes for parameter in model.parameters())
    yield race("Qwen3.5 at 0.8B: decode a token", ours, "transformers", min(theirs), 2, moved=moved)
