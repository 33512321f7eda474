"""Small random transformers models of each family, and the one real checkpoint."""

import copy
import math

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.deepseek_v2 import modeling_deepseek_v2

from models.loading.safetensors_io import per_expert

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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

SECTIONS = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 16,
    "linear_num_key_heads": 2, "linear_key_head_dim": 10, "linear_num_value_heads": 4,
    "linear_value_head_dim": 18, "attention_bias": True,
    "rope_parameters": {**SECTIONS, "partial_rotary_factor": 0.5},
}  # fmt: skip
SHARED_EXPERT = {**EXPERTS, "shared_expert_intermediate_size": 28}
# With many heads, no key's score is zero in all of them, and so none tie.
QWEN4 = {
    **HYBRID, "hc_count": 3, "hc_lowrank": 10, "indexer_n_heads": 24, "indexer_head_dim": 12,
    "indexer_budget": 9, "indexer_compress_ratio": 3,
}  # fmt: skip
NGRAMS = {
    "ple_layer_ids": [1, 3], "ple_embed_dim": 20, "heads_per_ngram": 2, "ngram_vocab_size_base": 30,
    "make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 5, "ple_conv_kernel_size": 3,
    "eos_token_id": 2,
}  # fmt: skip
INDEXER = {"index_n_heads": 24, "index_head_dim": 12, "q_lora_rank": 16}
V4 = {
    **INDEXER, "index_topk": 4, "num_key_value_heads": 1, "head_dim": 20, "qk_rope_head_dim": 8,
    "sliding_window": 5, "o_groups": 2, "o_lora_rank": 14, "hc_mult": 3, "hc_sinkhorn_iters": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 7},
    "mlp_layer_types": ["hash_moe", "moe", "moe"], "n_routed_experts": 8, "num_experts_per_tok": 3,
    "intermediate_size": 20, "moe_intermediate_size": 20, "swiglu_limit": 0.8, "mlp_bias": True,
    "rope_theta": 50.0, "compress_rope_theta": 400.0,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
}  # fmt: skip
# The families with recurrent or compressed state. Those without `_text` are whole multimodal models.
STATEFUL = {
    "qwen3_next": (
        "qwen3_next",
        {**HYBRID, **SHARED_EXPERT, "mlp_only_layers": [1], "rope_parameters": {"rope_theta": 100.0}},
    ),
    "qwen3_5": ("qwen3_5", {**HYBRID, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**HYBRID, **SHARED_EXPERT}),
    "qwen4": ("qwen4", {**QWEN4, "output_gate_type": "sigmoid"}),
    "qwen4_moe": ("qwen4_moe_text", {**QWEN4, **SHARED_EXPERT, **NGRAMS}),
    "deepseek_v32": ("deepseek_v32", {**LATENT, **INDEXER, "index_topk": 11, "n_group": 4, "topk_group": 2}),
    "deepseek_v4": ("deepseek_v4", V4),
}
# The same networks under other names.
ALIASES = {"qwen4_exp": ("qwen4_exp", {**STATEFUL["qwen4_moe"][1], "indexer_kv_heads": 1})}
VISION = {
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {**WINDOW, "max_window_layers": 2, "rope_parameters": {**SECTIONS, "mrope_section": [2, 2, 2]}},
    ),
    "qwen3_vl": ("qwen3_vl", {"head_dim": 8, "rope_parameters": SECTIONS, "tie_word_embeddings": True}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        {
            **EXPERTS,
            "head_dim": 8,
            "rope_parameters": SECTIONS,
            "mlp_only_layers": [1],
            "tie_word_embeddings": False,
        },
    ),
}
TOWER = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48,
    "patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0],
}  # fmt: skip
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
    model_type, settings = {**DECODERS, **STATEFUL, **ALIASES, **VISION, **PATCH_ONLY}[family]
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = copy.deepcopy({**COMMON, **settings, **changes})
    if family in DECODERS or family in PATCH_ONLY or f"{model_type}_text" not in CONFIG_MAPPING:
        return AutoConfig.for_model(model_type, **settings)
    tied = settings.get("tie_word_embeddings", False)
    return AutoConfig.for_model(
        model_type, text_config=settings, vision_config=dict(TOWER), tie_word_embeddings=tied
    )


def randomize(module):
    """Every tensor matters: no bias, norm, router or sink keeps its neutral starting value."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8, generator=generator).topk(tensor.shape[1]).indices)
        elif name.endswith("A_log"):  # memories that last from a few tokens to all of a test's
            tensor.copy_(noise - 3)
        elif "norm" in name:
            tensor.copy_(0.2 * noise + float(tensor.any()))  # some norms are centered on zero
        elif tensor.is_floating_point():
            tensor.copy_(noise * (tensor.shape[-1] ** -0.5 if tensor.dim() > 1 else 0.3))
    return module.eval()


def mended(module, config):
    """Early releases of transformers 5 get DeepSeek's YaRN scale and its routing by groups wrong."""
    if hasattr(modeling_deepseek_v2, "yarn_apply_mscale"):
        return module
    for part in module.modules():
        if config.model_type == "deepseek_v3" and hasattr(part, "e_score_correction_bias"):
            part.e_score_correction_bias += 2  # they give the other groups' experts a merit of zero
        elif config.model_type == "deepseek_v2" and hasattr(part, "shared_experts"):
            part.num_experts = config.n_routed_experts
        elif config.model_type == "deepseek_v2" and hasattr(part, "kv_b_proj"):
            rope = config.rope_parameters
            part.scaling *= (1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope.get("factor", 1))) ** 2
    return module


def small_model(family, **changes):
    config = small_config(family, **changes)
    multimodal = family not in PATCH_ONLY and hasattr(config, "vision_config")
    kind = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    return mended(randomize(kind.from_config(config, attn_implementation="eager")), config)


def padded_batch(*lengths):
    """Left-padded token ids, their mask, and the positions that `generate` would give them."""
    ids = torch.randint(2, VOCAB, (len(lengths), max(lengths)))
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return ids * mask, mask, (mask.cumsum(dim=1) - 1).clamp(min=0)


def assert_same_gradients(model, peer):
    """After a backward pass through both. transformers stacks the experts, and joins a table's shards."""
    theirs = {}
    for name, parameter in peer.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        theirs.update(per_expert(name.replace("language_model.", ""), gradient))
    for name, parameter in model.named_parameters():
        table, _, shard = name.removesuffix(".weight").partition(".shard_")
        expected = (
            theirs[f"{table}.weight"].chunk(NGRAMS["split_ngram_parts"])[int(shard)]
            if shard
            else theirs[name]
        )
        actual = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, msg=f"{name}: {{}}".format)


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
