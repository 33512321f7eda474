"""The public names and signatures. A change to one needs an upgrade step in CHANGELOG.md."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import layers
import layers.functional
import layers.hf
import models
from models.cache import DecoderCache
from models.cli.arguments import _parser
from models.decoder import CausalLM

ROOT = Path(__file__).parents[1]
ROTARY = (
    "head_size, rotary_dim=None, max_position_embeddings=2048, base=None, is_neox_style=True, dtype=None, "
    "init_cache=True, *, scaling=None, backend=None, fixed_length=None"
)
EAGER = "positions, query, key=None, offsets=None, is_neox_style_override=None, *, inplace=False"
GRAPH = EAGER.replace("*", "max_seq_len=None, is_prefill=True, is_qwen_torchair=False, *")
ATTEND = "query, key, value, *, cache=None, key_mask=None, cu_seqlens=None, kept_query=None"
FLASH = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
GENERATE = (
    "model, prompts, *, max_new_tokens, temperature=0.0, top_k=None, top_p=None, min_p=None, "
    "repetition_penalty=None, seed=None, stop_token_ids=None, cache=None, compile=False, batch_size=None, "
    "draft=None"
)
PLACE = "backend=None, device=None, dtype=None"
BLOCKS = {
    layers.GroupedQueryAttention: "hidden_size, num_heads, *, num_kv_heads=None, head_size=None, "
    "window=None, keep_first=0, rotary=None, qkv_bias=False, output_bias=False, qk_norm=False, "
    f"centered_norm=False, eps=1e-06, output_gate=False, dropout=0.0, {PLACE}",
    layers.LatentAttention: "hidden_size, num_heads, *, kv_lora_rank, q_lora_rank=None, "
    "qk_nope_head_dim=None, qk_rope_head_dim=None, v_head_dim=None, rotary=None, scale=None, bias=False, "
    f"window=None, keep_first=0, dropout=0.0, {PLACE}",
    layers.SparseLatentAttention: "hidden_size, num_heads, *, kv_lora_rank, top_k, rotary=None, "
    f"index_heads=8, index_head_size=None, {PLACE}, **options",
    layers.CompressedAttention: "hidden_size, num_heads, *, window, compress_rate, top_k=None, "
    "head_size=None, rotary=None, q_lora_rank=None, o_groups=1, o_lora_rank=None, index_heads=8, "
    f"index_head_size=None, eps=1e-06, dropout=0.0, {PLACE}",
    layers.GatedDeltaNet: "hidden_size, num_heads, *, head_size=None, num_key_heads=None, value_size=None, "
    f"conv_size=4, eps=1e-06, fused=False, output_gate='silu', {PLACE}",
    layers.MixtureOfExperts: "hidden_size, intermediate_size, num_experts, top_k, *, scoring='softmax', "
    "normalize=None, scale=1.0, groups=1, top_groups=1, vocab_size=None, shared_size=0, shared_bias=False, "
    f"gate_shared=False, limit=None, {PLACE}",
    layers.GatedMLP: f"hidden_size, intermediate_size, *, bias=False, limit=None, {PLACE}",
    layers.RMSNorm: f"size, eps=1e-06, *, centered=False, {PLACE}",
}  # fmt: skip
SIGNATURES = [
    *BLOCKS.items(),
    (layers.GatedDeltaNet.forward, "hidden, *, positions=None, cache=None, key_mask=None, cu_seqlens=None"),
    (layers.CompressedAttention.indexer_loss, "hidden, *, positions=None, key_mask=None, cu_seqlens=None"),
    (layers.MixtureOfExperts.forward, "hidden, token_ids=None"),
    (layers.MixtureOfExperts.balance_loss, "hidden, token_ids=None, *, key_mask=None"),
    (layers.AscendRotaryEmbedding, ROTARY),
    (layers.AscendRotaryEmbedding.forward, EAGER),
    (layers.AscendRotaryEmbedding.explain, EAGER),
    (layers.AscendRotaryEmbedding.from_config, "config, *, layer_type=None, backend=None"),
    (layers.AscendRotaryEmbedding.cos_sin, "positions"),
    (layers.AscendRotaryEmbedding.rotate, "query, key, cos, sin, *, inplace=False"),
    (layers.TorchairRotaryEmbedding, ROTARY),
    (layers.TorchairRotaryEmbedding.forward, GRAPH),
    (layers.TorchairRotaryEmbedding.explain, GRAPH),
    (
        layers.AscendDeepseekScalingRotaryEmbedding,
        "head_size, rotary_dim, max_position_embeddings, base, is_neox_style, scaling_factor, dtype, *, "
        "extrapolation_factor=1, attn_factor=1, beta_fast=32, beta_slow=1, mscale=1, "
        "mscale_all_dim=0, backend=None",
    ),
    (
        layers.AscendDeepseekScalingRotaryEmbedding.forward,
        "positions, query, key, offsets=None, max_seq_len=None, *, inplace=False",
    ),
    (layers.AscendRotaryEmbedding.forward_native, "positions, query, key=None, offsets=None"),
    (layers.AscendRotaryEmbedding.get_cos_sin, "seqlen"),
    (
        layers.SlidingWindowAttention,
        "num_heads, head_size, window=None, *, num_kv_heads=None, scale=None, causal=True, softcap=None, "
        "learned_sinks=False, keep_first=0, dropout=0.0, alibi_slopes=None, backend=None",
    ),
    (layers.functional.flash_attn_func, f"q, k, v, {FLASH}"),
    (
        layers.functional.flash_attn_varlen_func,
        f"q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, {FLASH}, block_table=None",
    ),
    (
        layers.functional.flash_attn_with_kvcache,
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False",
    ),
    (layers.SlidingWindowAttention.forward, ATTEND),
    (layers.SlidingWindowAttention.explain, ATTEND),
    *[
        (owner.new_cache, "*, rollback=0, max_length=None, dtype=None")
        for owner in (layers.SlidingWindowAttention, CausalLM)
    ],
    *[(owner.rewind, "n") for owner in (layers.KVCache, DecoderCache)],
    *[(owner.select, "rows") for owner in (layers.KVCache, DecoderCache)],
    (layers.PagedKV, "key_pages, value_pages, block_table, lengths"),
    (
        layers.functional.chunk_gated_delta_rule,
        "q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, "
        "use_qk_l2norm_in_kernel=False, cu_seqlens=None",
    ),
    (layers.hf.patch, "model, *, linear=False"),
    (layers.hf.RotaryEmbedding, "config"),
    (layers.hf.unpatch, "model"),
    (
        models.load,
        "name_or_folder, *, dtype=None, device=None, backend=None, rotary='ascend', rope_scaling=None, "
        "window=None, keep_first=0, revision=None, device_mesh=None, cache_dtype=None, quantize=None, "
        "adapter=None",
    ),
    (
        models.from_config,
        "config, *, dtype=None, device=None, backend=None, rotary='ascend', rope_scaling=None, window=None, "
        "keep_first=0, revision=None, device_mesh=None, cache_dtype=None, quantize=None, adapter=None",
    ),
    (CausalLM.save_pretrained, "folder"),
    (CausalLM.forward, "input_ids, *, attention_mask=None, cache=None, logits_to_keep=0"),
    (models.stream, GENERATE),
    (models.generate, GENERATE),
    (models.Step, "row, token, finish_reason"),
]


@pytest.mark.parametrize(("function", "expected"), SIGNATURES, ids=lambda x: getattr(x, "__qualname__", ""))
def test_signature(function, expected):
    parameters = inspect.signature(function).parameters.values()
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"
    ]
    assert str(inspect.Signature(bare)) == f"({expected})"


def test_nothing_else_is_exported():
    rotaries = ["AscendDeepseekScalingRotaryEmbedding", "AscendRotaryEmbedding", "TorchairRotaryEmbedding"]
    assert set(layers.__all__) == {
        *rotaries,
        *(block.__name__ for block in BLOCKS),
        "KVCache",
        "PagedKV",
        "SlidingWindowAttention",
    }
    flash = {"flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"}
    assert set(layers.functional.__all__) == {*flash, "chunk_gated_delta_rule"}
    assert set(layers.hf.__all__) == {"RotaryEmbedding", "patch", "unpatch"}
    assert set(models.__all__) == {"load", "from_config", "stream", "generate", "Step"}
    for cache in (layers.KVCache, DecoderCache):
        protocol = {"step", "step_rows", "scratch", "run_for_stream"}  # for layers and generation, not users
        members = {name for name in dir(cache) if name[0] != "_"} - protocol
        assert members == {"length", "nbytes", "rewind", "select", "clone"}


def test_flags():
    flags = (
        "help prompt prompt-file chat system raw batch-size max-new-tokens stop json check explain "
        "temperature top-k top-p repetition-penalty seed model revision device dtype threads backend "
        "rotary compile rope-scaling window keep-first file chat-template-kwargs sample cache-dtype "
        "draft quantize adapter min-p messages chat-template"
    )
    assert set(_parser()._option_string_actions) == {"-h", *(f"--{flag}" for flag in flags.split())}


# From the bottom up. A file belongs to the longest prefix that it has, and imports only from that and from
# lower levels. Those of one level do not import each other.
LEVELS = [
    ["layers._support"],
    ["layers.quantization"],
    ["layers.backends.ops"],
    ["layers.backends.common"],
    ["layers.backends.custom_ops"],
    ["layers.backends.reference"],
    ["layers.backends.vendor"],
    ["layers.backends.cpu", "layers.backends.cuda", "layers.backends.npu"],
    ["layers.backends"],
    ["layers.cache"],
    ["layers"],
    ["layers.hf", "layers.vllm"],
    ["models.replay"],
    ["models"],
    ["models.families"],
    ["models.loading", "models.generation"],
    ["models.cli"],
    ["benchmarks", "scripts", "tests"],
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def part_of(name):
    return max((part for part in LEVEL if f"{name}.".startswith(f"{part}.")), key=len, default=None)


def test_imports_go_one_way():
    upwards = []
    for path in [*ROOT.glob("layers/**/*.py"), *ROOT.glob("models/**/*.py")]:
        where, imported = ".".join(path.relative_to(ROOT).with_suffix("").parts), []
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported += [prefix + alias.name for alias in node.names]
        for name in imported:
            own, other = part_of(where), part_of(name)
            if other not in (None, own) and LEVEL[other] >= LEVEL[own] and where != "models.__init__":
                upwards.append((where, name))
            assert own.startswith(("layers.hf", "models")) or not name.startswith("transformers"), where
            assert own == "layers.vllm" or not name.startswith("vllm"), where
    assert not upwards


def test_layers_needs_torch_alone_and_works_beside_another_models_package(tmp_path):
    (tmp_path / "models.py").write_text("MINE = True")
    script = f"""
import sys, torch
sys.path.append({str(ROOT)!r})
state = lambda: (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype())
before = state()
import layers, models
x = torch.ones(1, 2, 1, 8)
layers.SlidingWindowAttention(1, 8)(*layers.AscendRotaryEmbedding(8)(torch.tensor([[0, 1]]), x, x), x)
assert models.MINE and state() == before
assert not {{"transformers", "triton", "torch_npu", "torch._dynamo"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
