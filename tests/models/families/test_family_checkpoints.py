"""The newer families' checkpoints, as their makers publish them and as transformers saves them."""

import copy
import json
import re
import shutil

import pytest
import sympy
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import models
from layers.ngram_embedding import NGramEmbedding
from models.loading import layouts, safetensors_io
from tests.support.adapters import adapt
from tests.support.checkpoints import (
    STATEFUL,
    VISION,
    assert_same_logits,
    padded_batch,
    randomize,
    small_model,
)
from tests.support.folders import CONFIG, WEIGHTS, assert_loads_as, edit_json, edit_tensors

# Fewer layers and experts than the defaults have, which would take minutes to build.
FEWER = {"num_hidden_layers": 4, "num_experts": 16, "n_routed_experts": 16}


@pytest.mark.parametrize("family", [*STATEFUL, *VISION])
def test_a_default_config_has_the_tensors_of_transformers(tmp_path, family):
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    defaults = AutoConfig.for_model(family).get_text_config()
    changes = {name: value for name, value in FEWER.items() if hasattr(defaults, name)}
    changes |= {"ple_layer_ids": [2], "eos_token_id": 0} if family == "qwen4_moe" else {}
    multimodal = defaults.model_type != family
    config = AutoConfig.for_model(family, **({"text_config": changes} if multimodal else changes))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        peer = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_config(config)
    theirs = {}
    for name, tensor in peer.state_dict().items():
        name = name.replace("language_model.", "")
        if name.endswith("ngram_embedding.weight"):
            theirs |= {
                name.replace("weight", f"shard_{i}.weight"): x for i, x in enumerate(tensor.chunk(512))
            }
        elif ".visual." not in name:
            theirs |= safetensors_io.per_expert(name, tensor)
    ours = models.load(tmp_path, device="meta").state_dict()
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in theirs.items()}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_moe", "deepseek_v4", "qwen2_5_vl", "qwen3_vl_moe"])
def test_names_as_transformers_holds_them_in_memory(saved, tmp_path, family):
    saved(family)[0].save_pretrained(tmp_path, save_original_format=False)
    assert_loads_as(tmp_path, saved(family)[0])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_a_language_model_saved_without_its_tower(saved, tmp_path, family):
    peer = saved(family)[0]
    peer.model.language_model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / CONFIG).read_text())["model_type"] == f"{family}_text"
    assert_loads_as(tmp_path, peer)


def test_the_flat_config_of_qwen2_5_vl(saved, tmp_path):
    peer, folder = saved("qwen2_5_vl")[0], shutil.copytree(saved("qwen2_5_vl")[1], tmp_path / "flat")
    whole = json.loads((folder / CONFIG).read_text())
    text = whole.pop("text_config")
    rope = text.pop("rope_parameters")
    old = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": [2, 2, 2]}}
    (folder / CONFIG).write_text(json.dumps({**text, **whole, **old}))
    assert_loads_as(folder, peer)


@pytest.mark.parametrize("inner_size", [20, 24, 48])
def test_the_transposed_experts_of_qwen3_vl(tmp_path, inner_size):
    """With the last two sizes, one of the stacks is square."""
    peer = small_model("qwen3_vl_moe", moe_intermediate_size=inner_size)
    peer.save_pretrained(tmp_path, save_original_format=False)
    edit_tensors(tmp_path, {name: x.mT for name, x in peer.state_dict().items() if ".experts." in name})
    assert_loads_as(tmp_path, peer)


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("qwen3_5", "mtp.layers.0.self_attn.q_proj.bias"),
        ("qwen3_5", "model.visual.blocks.9.attn.qkv.bias"),
        ("deepseek_v32", "model.layers.3.self_attn.indexer.k_norm.bias"),
        ("deepseek_v4", "mtp.0.ffn.gate.bias"),
    ],
)
def test_towers_and_prediction_layers_are_never_read(saved, monkeypatch, family, extra):
    read = safetensors_io.read_tensors
    unreadable = {extra: torch.empty(3, device="meta")}
    monkeypatch.setattr(safetensors_io, "read_tensors", lambda *arguments: read(*arguments) | unreadable)
    assert_loads_as(saved(family)[1], saved(family)[0])


def test_an_adapter_over_a_whole_multimodal_model(tmp_path):
    peer = small_model("qwen3_5")
    peer.save_pretrained(tmp_path)
    modules = "model.language_model.layers.0.linear_attn.in_proj_qkv", "model.visual.blocks.0.attn.qkv"
    adapt(peer, tmp_path, dict.fromkeys(modules, (4, 3)))
    assert_loads_as(tmp_path, peer, adapter=tmp_path)


MAKERS_NAMES = {
    "embed.weight": "embed_tokens.weight",
    "head.weight": "lm_head.weight",
    "norm.weight": "norm.weight",
    "hc_head_fn": "hc_head.hc_fn",
    "layers.2.hc_ffn_scale": "layers.2.ffn_hc.scale",
    "layers.2.attn.kv_norm.weight": "layers.2.self_attn.kv_norm.weight",
    "layers.2.attn.compressor.norm.weight": "layers.2.self_attn.compressor.kv_norm.weight",
    "layers.2.attn.indexer.compressor.ape": "layers.2.self_attn.compressor.indexer.position_bias",
    "layers.2.attn.indexer.wq_b.scale": "layers.2.self_attn.compressor.indexer.q_b_proj.weight_scale_inv",
    "layers.2.ffn.experts.7.w3.scale": "layers.2.mlp.experts.7.up_proj.weight_scale_inv",
}


def test_the_makers_names_for_deepseek_v4():
    assert {name: layouts.respelled(name, "deepseek_v4") for name in MAKERS_NAMES} == MAKERS_NAMES


@pytest.mark.usefixtures("unrounded_inputs")
def test_deepseek_v4_with_fp4_experts_and_fp8_attention(tmp_path):
    small_model(
        "deepseek_v4", hidden_size=64, moe_intermediate_size=32, intermediate_size=32
    ).save_pretrained(tmp_path)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    plain, packed = {}, {}
    for name, tensor in load_file(tmp_path / WEIGHTS).items():
        plain[name] = packed[name.removeprefix("model.")] = tensor.clone()
        if expert := re.search(r"\.experts\.\d", name):
            codes = torch.randint(16, tensor.shape)
            stored, exact = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().view(torch.int8), values[codes]
        elif name.endswith(("wq_a.weight", "wo_a.weight")):
            exact = (stored := torch.randn(tensor.shape).to(torch.float8_e4m3fn)).float()
        else:
            continue
        rows, columns = (1, 32) if expert else (4, 8)
        scales = 2.0 ** torch.randint(-5, -2, (len(tensor) // rows, tensor.shape[1] // columns))
        plain[name] = exact * scales.kron(torch.ones(rows, columns))
        stem = name.removeprefix("model.").removesuffix("weight")
        packed |= {f"{stem}weight": stored, f"{stem}scale": scales.to(torch.float8_e8m0fnu)}
    edit_tensors(tmp_path, plain)
    peer = copy.deepcopy(AutoModelForCausalLM.from_pretrained(tmp_path))
    (tmp_path / WEIGHTS).unlink()
    save_file(packed, tmp_path / WEIGHTS)
    quantization = {"quant_method": "fp8", "weight_block_size": [4, 8], "scale_fmt": "ue8m0"}
    edit_json(tmp_path / CONFIG, quantization_config=quantization, expert_dtype="fp4")
    assert_loads_as(tmp_path, peer)


def test_ngram_tables_in_other_pieces_than_the_config_says(saved, tmp_path):
    folder = shutil.copytree(saved("qwen4_moe")[1], tmp_path / "other")
    edit_json(folder / CONFIG, split_ngram_parts=3)
    assert_loads_as(folder, saved("qwen4_moe")[0])
    edit_tensors(folder, {name: None for name in load_file(folder / WEIGHTS) if "shard_1" in name})
    with pytest.raises(ValueError, match="shard_1"):
        models.load(folder)


def ngram_table(least_rows, number, heads=2, longest=3):
    sizes = {"longest": longest, "heads": heads, "least_rows": least_rows, "number": number}
    with torch.device("meta"):
        return NGramEmbedding(heads * (longest - 1), **sizes, multiple=1, shards=1, end_token=0)


@pytest.mark.parametrize(
    ("least", "number", "heads", "longest"),
    [(1, 0, 2, 3), (2, 1, 256, 16), (49, 2, 1, 2), (20_000_000, 1, 8, 3), (2**31, 3, 256, 16)],
)
def test_each_head_has_the_next_prime_as_its_rows(least, number, heads, longest):
    """Trial division would take minutes for the last, whose sizes are the largest allowed."""
    count, primes = heads * (longest - 1), [least - 1]
    for _ in range((number + 1) * count):
        primes.append(sympy.nextprime(primes[-1]))
    table = ngram_table(least, number, heads, longest)
    assert table.state_dict()["ngram_embedding.shard_0.weight"].shape == (sum(primes[-count:]), 1)


def test_too_many_ngram_heads_over_all_layers():
    with pytest.raises(ValueError, match="n-gram heads in all layers must be at most 16,384, got 19,200"):
        ngram_table(2**31, 4, 256, 16)


@pytest.mark.parametrize(
    ("family", "buffer", "value", "message"),
    [
        ("qwen4_moe", "ngram_heads_offsets", -1, "must hold values from 0 to .* got -1"),
        ("qwen4_moe", "ngram_heads_offsets", 2**63 - 1, "must hold values from 0"),
        ("qwen4_moe", "ngram_heads_offsets", 150, r"\+ ngram_heads_vocab_sizes must"),  # 43 rows, of 152
        ("qwen4_moe", "ngram_heads_vocab_sizes", 0, "must hold values from 1 to .* got 0"),
        ("qwen4_moe", "ngram_heads_vocab_sizes", 10**6, "must hold values from 1 to .* got 1,000,000"),
        ("deepseek_v4", "tid2eid", 8, "must hold values from 0 to 7, got 8"),
        ("deepseek_v4", "tid2eid", -1, "must hold values from 0 to 7, got -1"),
    ],
)
def test_indices_out_of_range(saved, tmp_path, family, buffer, value, message):
    folder = shutil.copytree(saved(family)[1], tmp_path / family)
    model = models.load(folder)
    name = next(name for name in model.state_dict() if name.endswith(buffer))
    right, wrong = model.get_buffer(name).clone(), model.get_buffer(name).clone()
    wrong.view(-1)[-1] = value
    edit_tensors(folder, {next(x for x in sorted(load_file(folder / WEIGHTS)) if x.endswith(buffer)): wrong})
    with pytest.raises(ValueError, match=f"{name} {message}"):
        models.load(folder)
    with pytest.raises(ValueError, match=f"{name} {message}"):
        copy.deepcopy(model).load_state_dict({name: wrong}, strict=False)
    with pytest.raises(ValueError, match=f"{name} must be a tensor of integers"):
        model.load_state_dict({name: right + 0.5}, strict=False)
    assert torch.equal(model.get_buffer(name), right)


def test_a_token_may_name_one_expert_twice(tmp_path):
    peer = small_model("deepseek_v4")
    table = peer.model.layers[0].mlp.gate.tid2eid
    table[:, 1] = table[:, 0]
    peer.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, peer)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v4"])
def test_rope_scaling_keeps_the_base_and_the_layout(saved, family):
    rule, ids = (
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16},
        padded_batch(30)[0],
    )
    own = STATEFUL[family][1].get("rope_parameters")
    peer = small_model(family, **({"rope_scaling": rule} if own is None else {"rope_parameters": own | rule}))
    assert_same_logits(models.load(saved(family)[1], rope_scaling=rule)(ids), peer(ids).logits)


@pytest.mark.parametrize("key", ["alpha", "rope_dim", "mrope_section"])
def test_rope_scaling_with_a_key_that_the_family_does_not_read(saved, key):
    with pytest.raises(ValueError, match=f"'{key}', which qwen3 models do not read"):
        models.load(saved("qwen3")[1], rope_scaling={"rope_type": "dynamic", "factor": 2.0, key: 4})


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_next", {"linear_num_key_heads": 3}, "multiple of the 3 key heads, got 4"),
        ("qwen3_next", {"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ("qwen3_5", {"text_config": [1]}, "text_config .* must be a JSON object"),
        ("qwen4_moe", {"ngram_vocab_size_base": 2**60}, "ngram_vocab_size_base must be at most"),
        ("qwen4_moe", {"split_ngram_parts": 2**13 + 1}, "split_ngram_parts, summed .* at most 16,384"),
        ("qwen4_moe", {"make_ngram_vocab_size_divisible_by": 2**62}, "divisible_by must be at most"),
        ("qwen4_moe", {"ple_embed_dim": 2**60}, "ple_embed_dim must be at most"),
        ("qwen4_moe", {"ple_conv_kernel_size": 2**16}, "ple_conv_kernel_size must be at most 256"),
        ("deepseek_v32", {"index_topk": 0}, "index_topk"),
        ("deepseek_v4", {"o_groups": 3}, "o_groups must divide the 4 attention heads, got 3"),
        ("deepseek_v4", {"scoring_func": "tanh"}, "scoring_func"),
        ("deepseek_v4", {"compress_rates": {}}, "compress rate of compressed_sparse_attention"),
    ],
)
def test_a_config_that_cannot_be_honoured(saved, tmp_path, family, changes, message):
    shutil.copy(saved(family)[1] / CONFIG, tmp_path)
    edit_json(tmp_path / CONFIG, **changes)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path, device="meta")


def test_kimi_k2_is_deepseek_v3(saved, tmp_path):
    peer, folder = saved("deepseek_v3")[0], shutil.copytree(saved("deepseek_v3")[1], tmp_path / "kimi")
    edit_json(folder / CONFIG, model_type="kimi_k2", auto_map={"AutoConfig": "absent.DeepseekV3Config"})
    assert_loads_as(folder, peer)
    models.load(folder).save_pretrained(tmp_path)
    assert AutoConfig.from_pretrained(tmp_path).model_type == "deepseek_v3"


def test_the_language_model_of_kimi_k25(saved, tmp_path):
    if "kimi_k25" not in CONFIG_MAPPING:
        pytest.skip("this transformers has no kimi_k25")
    text = {**saved("deepseek_v3")[0].config.to_dict(), "model_type": "kimi_k2"}
    tower = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "kimi_k25", text_config=text, vision_config=tower, tie_word_embeddings=False
    )
    peer = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    peer.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, peer)
