"""The sizes and rotary settings of published models, by their publishers' names for them.

The figures and the spelling of the keys are those of each `config.json`, and the credit is the publishers':
Alibaba's Qwen team, DeepSeek, Moonshot AI, Meta, Mistral AI, Google, OpenAI and Microsoft. They were read
from public copies, not from the publishers' own repositories. Keys that the tests do not need are left out.
"""

_SIZES = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size",
    "max_position_embeddings",
)  # fmt: skip


def _config(model_type, *sizes, **settings):
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **settings}


def _yarn(factor, original, **settings):
    return {"type": "yarn", "factor": factor, "original_max_position_embeddings": original, **settings}


def _hybrid(model_type, layers, *sizes, **settings):
    rope = {
        "rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10], "mrope_interleaved": True,
    }  # fmt: skip
    text = _config(
        f"{model_type}_text", layers, *sizes, head_dim=256, eos_token_id=248_044,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * (layers // 4), rope_parameters=rope,
        linear_num_key_heads=16, linear_num_value_heads=48, **settings,
    )  # fmt: skip
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": False}


_QWEN2 = {"use_sliding_window": False, "max_window_layers": 21, "rope_theta": 1e6}
_QWEN3 = {"head_dim": 128, "rope_scaling": None, "rope_theta": 10**6, "sliding_window": None}
_V3 = {
    "intermediate_size": 18_432, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_group": 8,
    "topk_group": 4, "first_k_dense_replace": 3, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "topk_method": "noaux_tc", "scoring_func": "sigmoid", "rope_theta": 10_000,
    "rope_scaling": _yarn(40, 4096, mscale=1.0, mscale_all_dim=1.0),
}  # fmt: skip
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128}

# Those whose rotary module takes one position for each token, and has its settings at the top level.
PLAIN_ROTARY = {
    "Qwen2.5-0.5B-Instruct": _config(
        "qwen2", 24, 896, 14, 2, 151_936, 32_768, **_QWEN2, intermediate_size=4864, sliding_window=32_768,
        tie_word_embeddings=True,
    ),
    "Qwen2.5-7B-Instruct with its model card's YaRN": _config(
        "qwen2", 28, 3584, 28, 4, 152_064, 32_768, intermediate_size=18_944, rope_theta=1e6,
        rope_scaling=_yarn(4.0, 32_768),
    ),
    "DeepSeek-R1-Distill-Qwen-1.5B": _config(
        "qwen2", 28, 1536, 12, 2, 151_936, 131_072, **_QWEN2 | {"rope_theta": 10_000}, intermediate_size=8960,
        sliding_window=4096, use_mrope=False,
    ),
    "Qwen3-0.6B": _config(
        "qwen3", 28, 1024, 16, 8, 151_936, 40_960, **_QWEN3, intermediate_size=3072, tie_word_embeddings=True
    ),
    "Qwen3-30B-A3B": _config(
        "qwen3_moe", 48, 2048, 32, 4, 151_936, 40_960, **_QWEN3, num_experts=128, moe_intermediate_size=768
    ),
    "Qwen3-Coder-480B-A35B-Instruct": _config(
        "qwen3_moe", 62, 6144, 96, 8, 151_936, 262_144, **_QWEN3 | {"rope_theta": 10**7}, num_experts=160,
        moe_intermediate_size=2560, shared_expert_intermediate_size=0, qkv_bias=False, use_qk_norm=True,
    ),
    "DeepSeek-V2-Lite": _config(
        "deepseek_v2", 27, 2048, 16, 16, 102_400, 163_840, intermediate_size=10_944, q_lora_rank=None,
        moe_intermediate_size=1408, n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6,
        first_k_dense_replace=1, rope_theta=10_000,
        rope_scaling=_yarn(40, 4096, mscale=0.707, mscale_all_dim=0.707),
    ),
    "DeepSeek-V3": _config("deepseek_v3", 61, 7168, 128, 128, 129_280, 163_840, **_V3),
    "Llama-3.2-1B-Instruct": _config(
        "llama", 16, 2048, 32, 8, 128_256, 131_072, intermediate_size=8192, tie_word_embeddings=True,
        rope_theta=5e5, eos_token_id=[128_001, 128_008, 128_009],
        rope_scaling={
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "Mistral-7B-v0.1": _config(
        "mistral", 32, 4096, 32, 8, 32_000, 32_768, intermediate_size=14_336, sliding_window=4096,
        rope_theta=1e4,
    ),
    "gemma-2-2b-it": _config("gemma2", 26, 2304, 8, 4, 256_000, 8192, head_dim=256, rope_theta=1e4),
    "gemma-3-1b-it": _config(
        "gemma3_text", 26, 1152, 4, 1, 262_144, 32_768, head_dim=256, rope_theta=10**6, rope_scaling=None,
        rope_local_base_freq=10_000, sliding_window_pattern=6,
    ),
    "gpt-oss-20b": _config(
        "gpt_oss", 24, 2880, 64, 8, 201_088, 131_072, head_dim=64, rope_theta=150_000,
        rope_scaling={
            "rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False,
        },
    ),
    # The long factors are a stand-in for the published 48, which rise from 1 to about 48.
    "Phi-4-mini-instruct": _config(
        "phi3", 32, 3072, 24, 8, 200_064, 131_072, original_max_position_embeddings=4096, rope_theta=1e4,
        partial_rotary_factor=0.75,
        rope_scaling={"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [*range(1, 49)]},
    ),
}  # fmt: skip
PUBLISHED = PLAIN_ROTARY | {
    "DeepSeek-V3.2": _config("deepseek_v32", 61, 7168, 128, 128, 129_280, 163_840, **_V3, **_INDEXER),
    "DeepSeek-V4-Flash": _config(
        "deepseek_v4", 43, 4096, 64, 1, 129_280, 2**20, **_INDEXER, head_dim=512, qk_rope_head_dim=64,
        q_lora_rank=1024, o_groups=8, o_lora_rank=1024, n_routed_experts=256, moe_intermediate_size=2048,
        num_hash_layers=3, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0], rope_theta=10_000,
        compress_rope_theta=160_000, rope_scaling=_yarn(16, 65_536),
    ),
    "Kimi-K2-Instruct": _config(
        "kimi_k2", 61, 7168, 64, 64, 163_840, 131_072,
        **_V3 | {
            "n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
            "rope_theta": 5e4,
            "rope_scaling": _yarn(32.0, 4096, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
        },
    ),
    "Qwen3.5-27B": _hybrid("qwen3_5", 64, 5120, 24, 4, 248_320, 262_144, intermediate_size=17_408),
    "Qwen3.8-Flash-Next": _hybrid(
        "qwen4_exp", 48, 2560, 24, 2, 248_320, 262_144, num_experts=512, moe_intermediate_size=640,
        shared_expert_intermediate_size=640, hc_count=4, hc_lowrank=320, indexer_n_heads=4,
        indexer_kv_heads=1, indexer_head_dim=128, indexer_budget=2048, indexer_compress_ratio=4,
        ple_layer_ids=[2], ple_embed_dim=2560, ngram_size=3, heads_per_ngram=8, split_ngram_parts=128,
        ngram_vocab_size_base=20_000_000, make_ngram_vocab_size_divisible_by=128, output_gate_type="sigmoid",
    ),
}  # fmt: skip
