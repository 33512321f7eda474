"""Small random transformers models of each family, and the one real checkpoint."""

import copy
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Published configs are not part of the repository. Their tests are skipped if this folder is absent.
PUBLISHED = sorted((Path(__file__).parents[2] / "shared" / "configs").glob("*.json"))
VOCAB = 97

COMMON = {
    "vocab_size": VOCAB, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 3,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
WINDOW = {"sliding_window": 5, "use_sliding_window": True}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
YARN = {
    "rope_type": "yarn", "rope_theta": 10_000.0, "factor": 4.0, "original_max_position_embeddings": 32,
    "mscale": 1.0, "mscale_all_dim": 0.707,
}  # fmt: skip
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 24, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8,
    "v_head_dim": 14, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20,
    "first_k_dense_replace": 1, "routed_scaling_factor": 1.7, "rope_parameters": YARN,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 32,
}  # fmt: skip
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 10_000.0, "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2], "long_factor": [1.5, 3.0, 6.0],
}  # fmt: skip

DECODERS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "ministral": (
        "ministral",
        {
            "sliding_window": 5,
            "head_dim": 12,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        },
    ),
    "qwen2": ("qwen2", {**WINDOW, "max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {**WINDOW, "max_window_layers": 2, "head_dim": 20}),
    "qwen2_moe": (
        "qwen2_moe",
        {**WINDOW, **EXPERTS, "shared_expert_intermediate_size": 28, "mlp_only_layers": [1]},
    ),
    "qwen3_moe": ("qwen3_moe", {**WINDOW, **EXPERTS, "norm_topk_prob": True, "decoder_sparse_step": 2}),
    "deepseek_v2_lite": ("deepseek_v2", {**LATENT, "q_lora_rank": None}),
    "deepseek_v2": (
        "deepseek_v2",
        {
            **LATENT,
            "q_lora_rank": 16,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "attention_bias": True,
        },
    ),
    "deepseek_v3": ("deepseek_v3", {**LATENT, "q_lora_rank": 16, "n_group": 4, "topk_group": 2}),
}
PATCH_ONLY = {
    "gemma2": (
        "gemma2",
        {"sliding_window": 5, "head_dim": 16, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "sliding_window": 5,
            "head_dim": 16,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {"sliding_window": 5, "head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "phi3": (
        "phi3",
        {"sliding_window": 7, "original_max_position_embeddings": 16, "rope_parameters": LONGROPE},
    ),
}


def small_config(family, **changes):
    model_type, settings = {**DECODERS, **PATCH_ONLY}[family]
    return AutoConfig.for_model(model_type, **copy.deepcopy({**COMMON, **settings, **changes}))


def randomize(module):
    """Every tensor matters: no bias, norm, router or sink keeps its neutral starting value."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(
            1 + 0.2 * noise
            if "norm" in name
            else noise * (tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.3)
        )
    return module.eval()


def small_model(family, **changes):
    return randomize(
        AutoModelForCausalLM.from_config(small_config(family, **changes), attn_implementation="eager")
    )


def padded_batch(*lengths):
    """Left-padded token ids, their mask, and the positions that `generate` would give them."""
    ids = torch.randint(2, VOCAB, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return ids * mask, mask, (mask.cumsum(dim=1) - 1).clamp(min=0)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
