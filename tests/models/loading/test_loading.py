"""Checkpoints as they come, and damaged ones."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import models
from models.loading import loader
from tests.support.checkpoints import padded_batch, small_model
from tests.support.folders import CONFIG, INDEX, UP, WEIGHTS, assert_loads_as, edit_json, edit_tensors


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda family: shutil.copytree(saved(family)[1], tmp_path / family)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("fused", [True, False])
def test_shards_with_fused_or_separate_experts(saved, tmp_path, family, fused):
    peer = saved(family)[0]
    peer.save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=not fused)
    weight_map = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    assert len(set(weight_map.values())) > 2
    assert any(name.endswith("gate_up_proj") for name in weight_map) == fused
    assert_loads_as(tmp_path, peer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_give_float32_answers(tmp_path, dtype):
    small_model("qwen3").to(dtype).save_pretrained(tmp_path)
    peer, model = small_model("qwen3"), models.load(tmp_path)
    peer.load_state_dict(model.state_dict())
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert not model.training and not any(parameter.requires_grad for parameter in model.parameters())
    assert_loads_as(tmp_path, peer)
    assert_loads_as(tmp_path, peer, dtype=torch.float32)
    ids = padded_batch(12)[0]
    narrow, expected = models.load(tmp_path, dtype=dtype)(ids), peer(ids).logits
    theirs = type(peer).from_pretrained(tmp_path, dtype=dtype)(ids).logits
    assert narrow.dtype == dtype
    assert (narrow - expected).norm() < 1.5 * (theirs - expected).norm()


def test_tied_embeddings(saved, copy_of):
    peer, folder = copy.deepcopy(saved("qwen2")[0]), copy_of("qwen2")
    model = models.load(folder, dtype=torch.float16)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    edit_tensors(folder, {"model.embed_tokens.weight": None, "lm_head.weight": peer.lm_head.weight})
    assert_loads_as(folder, peer)
    edit_tensors(folder, {"model.embed_tokens.weight": peer.lm_head.weight * 2})
    assert_loads_as(folder, type(peer).from_pretrained(folder))


def test_prediction_layer_and_remote_code_are_ignored(saved, copy_of):
    folder = copy_of("deepseek_v3")
    edit_tensors(folder, {"model.layers.3.eh_proj.weight": torch.ones(2, 2)})
    edit_json(
        folder / CONFIG, auto_map={"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    )
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    (folder / CONFIG).write_bytes(b"\xef\xbb\xbf" + (folder / CONFIG).read_bytes())
    assert_loads_as(folder, saved("deepseek_v3")[0])


def test_block_scaled_fp8(saved, copy_of, tmp_path):
    folder, quantized, restored = copy_of("deepseek_v3"), {}, {}
    plain = shutil.copytree(folder, tmp_path / "plain")
    for name, weight in load_file(folder / WEIGHTS).items():
        if "_proj" in name:  # blocks of 16 x 32, which do not divide these sizes
            scales = (1 + torch.rand(-(-weight.shape[0] // 16), -(-weight.shape[1] // 32))) / 300
            spread = torch.kron(scales, torch.ones(16, 32))[: weight.shape[0], : weight.shape[1]]
            quantized[name], quantized[name + "_scale_inv"] = (
                (weight / spread).to(torch.float8_e4m3fn),
                scales,
            )
            restored[name] = quantized[name].float() * spread
    edit_tensors(folder, quantized)
    edit_tensors(plain, restored)
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        models.load(folder)
    edit_json(
        folder / CONFIG,
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]},
    )
    assert_loads_as(folder, type(saved("deepseek_v3")[0]).from_pretrained(plain))
    edit_tensors(plain, {UP + "_scale_inv": quantized[UP + "_scale_inv"]})  # left by a dequantizer
    assert_loads_as(plain, type(saved("deepseek_v3")[0]).from_pretrained(plain))
    shutil.copy(folder / CONFIG, plain)
    with pytest.raises(ValueError, match="float32, yet has the scales"):
        models.load(plain)
    edit_tensors(folder, {UP + "_scale_inv": None})
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale_inv must have shape"):
        models.load(folder)


def test_a_mistral_with_layer_types_is_read_as_transformers_does(saved, copy_of):
    folder = copy_of("ministral")
    edit_json(folder / CONFIG, model_type="mistral", rope_interleave=True)  # which this family ignores
    assert_loads_as(folder, saved("ministral")[0])


def test_stop_tokens_come_from_both_configs(copy_of):
    folder = copy_of("llama")
    edit_json(folder / CONFIG, eos_token_id=7)
    edit_json(folder / "generation_config.json", eos_token_id=[9, 7])
    assert models.load(folder).stop_token_ids == (7, 9)


def test_the_cache_dtype_is_kept(saved):
    assert models.load(saved("llama")[1]).cache_dtype is None
    assert models.load(saved("llama")[1], cache_dtype=torch.float16).cache_dtype == torch.float16


def paste(folder, line):
    (folder / CONFIG).write_text((folder / CONFIG).read_text().replace("{", "{" + line + ",", 1))


@pytest.mark.parametrize("spelling", ["rope_type", "type"])
@pytest.mark.parametrize(
    "own",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}},
        {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": None},  # the pasted key comes twice
    ],
)
def test_a_pasted_yarn_block_keeps_the_base(copy_of, own, spelling):
    folder, yarn = copy_of("qwen3"), {"factor": 4.0, "original_max_position_embeddings": 32}
    edit_json(folder / CONFIG, **own)
    paste(folder, '"rope_scaling": ' + json.dumps({spelling: "yarn", **yarn}))
    assert_loads_as(
        folder, small_model("qwen3", rope_parameters={"rope_type": "yarn", "rope_theta": 1e6, **yarn})
    )


def test_a_family_that_transformers_lacks_names_the_version(copy_of, monkeypatch):
    folder = copy_of("llama")
    edit_json(folder / CONFIG, model_type="llama_9")
    family = loader.FAMILIES["llama"]._replace(min_transformers="5.99")
    monkeypatch.setitem(loader.FAMILIES, "llama_9", family)
    with pytest.raises(ValueError, match=r"llama_9 models need transformers 5\.99 or later, but 5\.\d+"):
        models.load(folder)


def test_a_tied_model_saved_from_the_bare_decoder(tmp_path):
    peer = small_model("qwen3", tie_word_embeddings=True)
    peer.model.save_pretrained(tmp_path)
    assert "norm.weight" in load_file(tmp_path / WEIGHTS)
    assert_loads_as(tmp_path, peer)


def rename_tensors(folder, rename):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    edit_tensors(folder, {**dict.fromkeys(tensors), **{rename(name): x for name, x in tensors.items()}})


@pytest.mark.parametrize(
    ("family", "prefix"),
    [
        *(("qwen3", x) for x in ("model.", "module.module.", "_orig_mod.module.", "_forward_module.model.")),
        *(("qwen3", x) for x in ("base_model.model.", "pretrained_model.", "actor.0.llm.", "model.model.")),
        ("qwen3_5", "module.policy."),  # with a vision tower
        ("deepseek_v4", "student.model."),  # with its makers' names
        ("qwen3_moe", "thinker."),
    ],
)
def test_names_saved_through_a_wrapper(saved, copy_of, family, prefix):
    folder = copy_of(family)
    rename_tensors(folder, lambda name: prefix + name.replace(".1.", ".1._checkpoint_wrapped_module.", 1))
    edit_tensors(folder, {f"{prefix.partition('.')[0]}.v_head.summary.weight": torch.ones(1, 48)})
    assert_loads_as(folder, saved(family)[0])


@pytest.mark.parametrize("other", ["draft.lm_head.weight", "teacher.model.layers.0.mlp.up_proj.weight"])
def test_a_second_models_tensors_are_not_taken(copy_of, other):
    folder = copy_of("qwen2")  # tied, so that it would take any head
    rename_tensors(folder, lambda name: f"student.{name}")
    edit_tensors(folder, {other: torch.ones(97, 48)})
    with pytest.raises(ValueError, match=f"has the tensor {other}, which"):
        models.load(folder)


@pytest.mark.parametrize("method", [{"quant_method": "bitsandbytes"}, {}])
def test_a_config_that_still_names_bitsandbytes(saved, copy_of, method):
    folder = copy_of("qwen3")
    edit_json(folder / CONFIG, quantization_config={**method, "load_in_4bit": True, "load_in_8bit": False})
    assert_loads_as(folder, saved("qwen3")[0])
    assert not hasattr(models.load(folder).config, "quantization_config")

    edit_tensors(folder, {UP: torch.zeros(1728, 1, dtype=torch.uint8), f"{UP}.absmax": torch.ones(54)})
    with pytest.raises(ValueError, match=f"quantized with 'bitsandbytes' .it has {UP}.absmax"):
        models.load(folder)
    (folder / WEIGHTS).unlink()  # an index is enough to tell, so that no shard is downloaded
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.SCB": "absent.safetensors"}}))
    with pytest.raises(ValueError, match=r"quantized with 'bitsandbytes' .it has lm_head\.SCB"):
        models.load(folder)


@pytest.mark.parametrize(
    "name",
    ["lm_head.bias", "model.norm.bias", "model.embed_positions.weight", "logit_scale", "output.weight"],
)
def test_a_tensor_that_could_count_is_never_dropped(copy_of, name):
    folder = copy_of("qwen2")
    edit_tensors(folder, {name: torch.ones(48)})
    with pytest.raises(ValueError, match=f"has the tensor {name}, which"):
        models.load(folder)


def test_harmless_leftovers(saved, copy_of):
    folder = copy_of("qwen3")
    names = ("model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.cos_cached", "v_head.0.weight")
    edit_tensors(folder, {**{name: torch.ones(4) for name in names}, "lm_head.bias": torch.zeros(97)})
    assert_loads_as(folder, saved("qwen3")[0])


@pytest.mark.parametrize("newer", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_shards(saved, tmp_path, newer):
    peer = copy.deepcopy(saved("llama")[0])
    peer.save_pretrained(tmp_path, max_shard_size="60KB")
    weight_map = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    save_file({UP: peer.get_parameter(UP).mul_(2)}, tmp_path / newer)
    edit_json(tmp_path / INDEX, weight_map={**weight_map, UP: newer})
    assert_loads_as(tmp_path, peer)
    edit_json(tmp_path / INDEX, weight_map={**weight_map, UP: max(weight_map.values()), "x": newer})
    with pytest.raises(ValueError, match=f"{UP} is in .* does not say which"):
        models.load(tmp_path)


def test_a_single_file_beside_shards(saved, tmp_path):
    peer, folder = saved("llama")
    peer.save_pretrained(tmp_path, max_shard_size="60KB")
    shutil.copy(folder / WEIGHTS, tmp_path)
    assert_loads_as(tmp_path, peer)
    edit_tensors(tmp_path, {UP: torch.ones(72, 48)})
    with pytest.raises(ValueError, match=f"has both .* differ in {UP}"):
        models.load(tmp_path)
    peer.save_pretrained(tmp_path)
    assert_loads_as(tmp_path, peer)


def test_weights_that_the_config_names(saved, copy_of):
    folder = copy_of("llama")
    (folder / WEIGHTS).rename(folder / "tuned.safetensors")
    with pytest.raises(FileNotFoundError, match=r"but there is tuned\.safetensors"):
        models.load(folder)
    edit_json(folder / CONFIG, transformers_weights="tuned.safetensors")
    assert_loads_as(folder, saved("llama")[0])


def test_gguf_is_named_with_what_to_use(saved, tmp_path, monkeypatch):
    def assert_refused(name):
        with pytest.raises((ValueError, OSError), match=r"GGUF, .* use the safetensors checkpoint"):
            models.load(name)

    monkeypatch.setattr("models.loading.source.snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(
        "models.loading.source.list_repo_files", lambda *_, **__: ["README.md", "Q8/rope.gguf"]
    )
    for name in ("owner/rope", "owner/rope/rope.gguf", "owner/rope-GGUF:Q4_K_M"):
        assert_refused(name)
    for name in ("rope.gguf", "sha256-00"):
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
        assert_refused(tmp_path / name)
    assert_refused(tmp_path)
    shutil.copy(saved("llama")[1] / CONFIG, tmp_path)
    assert_refused(tmp_path)


def test_a_checkpoint_in_a_subfolder_is_pointed_to(copy_of):
    with pytest.raises(FileNotFoundError, match=r"there is llama/config\.json; pass the subfolder"):
        models.load(copy_of("llama").parent)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / CONFIG).unlink(), "no config.json"),
        (lambda folder: truncate(folder / CONFIG), "config.json is not valid JSON"),
        (lambda folder: (folder / CONFIG).write_text("[]"), "JSON object"),
        (lambda folder: edit_json(folder / CONFIG, model_type="gpt2"), "'llama'.* got 'gpt2'"),
        (
            lambda folder: edit_json(folder / CONFIG, num_hidden_layers=10**9),
            "at most 1,024, got 1,000,000,000",
        ),
        (lambda folder: edit_json(folder / CONFIG, num_experts=10**9), "num_experts must be at most"),
        (lambda folder: edit_json(folder / CONFIG, num_attention_heads=0), "num_attention_heads .* got 0"),
        (lambda folder: edit_json(folder / CONFIG, head_dim=-4), "head_dim .* got -4"),
        (lambda folder: edit_json(folder / CONFIG, rms_norm_eps="small"), "rms_norm_eps"),
        (lambda folder: edit_json(folder / CONFIG, hidden_act="gelu"), "got 'gelu'"),
        (
            lambda folder: edit_json(folder / CONFIG, quantization_config={"quant_method": "hqq"}),
            "quantized with 'hqq'",
        ),
        (lambda folder: edit_json(folder / CONFIG, num_hidden_layers=4), "lacks the tensor model.layers.3"),
        (lambda folder: edit_json(folder / CONFIG, num_hidden_layers=2), "has the tensor model.layers.2"),
        (lambda folder: edit_json(folder / CONFIG, mlp_bias=False), r"has the tensor .*_proj\.bias"),
        (lambda folder: edit_tensors(folder, {UP: None}), f"lacks the tensor {UP}"),
        (lambda folder: edit_tensors(folder, {UP: None, "w3": torch.ones(1)}), f"{UP}, and has w3 instead"),
        (lambda folder: edit_tensors(folder, {"lm_head.weight": None}), "without its output head"),
        (
            lambda folder: edit_tensors(folder, {"norm.weight": torch.ones(48)}),
            "both model.norm.weight and norm.weight",
        ),
        (
            lambda folder: edit_json(folder / CONFIG, rope_theta=1e6),
            "1000000.0 at the top level and 500.0 in",
        ),
        (lambda folder: edit_json(folder / CONFIG, rope_scaling="yarn"), "rope_scaling .* got 'yarn'"),
        (
            lambda folder: edit_json(
                folder / CONFIG, rope_parameters={"rope_type": "default", "type": "yarn"}
            ),
            "rope_type 'default' and the type 'yarn'",
        ),
        (lambda folder: paste(folder, '"head_dim": 8'), "sets head_dim twice, to 8 and to 12"),
        (lambda folder: edit_json(folder / CONFIG, transformers_weights="../x"), "outside the checkpoint"),
        (lambda folder: edit_json(folder / CONFIG, transformers_weights="C:x"), "outside the checkpoint"),
        (
            lambda folder: edit_tensors(folder, {UP: torch.ones(48, 72)}),
            rf"{UP} has shape \[48, 72\].* \[72, 48\]",
        ),
        (
            lambda folder: edit_tensors(folder, {UP: torch.ones(72, 48, dtype=torch.int8)}),
            f"{UP} is stored as torch.int8",
        ),
        (lambda folder: truncate(folder / WEIGHTS), "model.safetensors is truncated"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs"), "not a safetensors file"),
        (
            lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"),
            "pickled weights are never read",
        ),
    ],
)
def test_damaged_checkpoint(copy_of, damage, message):
    folder = copy_of("llama")
    damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        models.load(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "00002-of.* is truncated"),
        (Path.unlink, "shard model-00002-of.* is missing"),
        (
            lambda shard: edit_json(shard.parent / INDEX, weight_map={UP: f"../{shard.name}"}),
            "outside the checkpoint",
        ),
        (
            lambda shard: edit_json(shard.parent / INDEX, weight_map={UP: str(shard)}),
            "outside the checkpoint",
        ),
        (lambda shard: edit_json(shard.parent / INDEX, weight_map=None), "must have a weight_map"),
    ],
)
def test_damaged_shards(saved, tmp_path, damage, message):
    saved("llama")[0].save_pretrained(tmp_path, max_shard_size="60KB")
    damage(next(tmp_path.glob("model-00002-*")))
    with pytest.raises((ValueError, OSError), match=message):
        models.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bfloat16"}, "got 'bfloat16'"),
        ({"cache_dtype": torch.int8}, "cache_dtype .* got torch.int8"),
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"device": "abacus"}, "'abacus' is not available"),
        ({"rotary": "graph"}, "'torchair', got 'graph'"),
        ({"window": 0}, "got 0"),
        ({"keep_first": 4}, "needs a window"),
        ({"rope_scaling": {"rope_type": "spiral"}}, "got 'spiral'"),
        ({"rope_scaling": "yarn"}, "mapping"),
        ({"revision": "main"}, "is a folder"),
        ({"device_mesh": 2}, "DeviceMesh"),
    ],
)
def test_bad_options(saved, options, message):
    with pytest.raises(ValueError, match=message):
        models.load(saved("llama")[1], **options)
