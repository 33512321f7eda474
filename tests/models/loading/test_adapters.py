"""LoRA adapters in PEFT's format, against transformers with the low-rank path added by hooks."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import models
from tests.support.adapters import ADAPTER, DOWN, QUERY, SETTINGS, adapt
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model
from tests.support.folders import CONFIG, WEIGHTS, assert_loads_as, edit_json, edit_tensors

FACTOR = f"base_model.model.{QUERY}.lora_A.weight"


@pytest.mark.parametrize(
    ("family", "modules", "options"),
    [
        ("qwen3", {QUERY: (4, 3), DOWN: (4, 3)}, {}),
        ("qwen3", {QUERY: (4, 6)}, {"use_rslora": True}),
        (
            "qwen3",
            {QUERY: (2, 6), DOWN: (4, 2)},
            {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.0.*_proj": 8}},
        ),
        ("llama", {QUERY: (4, 3)}, {"whole": ["lm_head.weight", "model.norm.weight", f"{DOWN}.bias"]}),
        ("qwen2", {"lm_head": (4, 3)}, {}),  # tied, and only one of the two changes
        ("qwen2", {"model.embed_tokens": (4, 3)}, {}),
        ("deepseek_v3", {"model.layers.1.self_attn.kv_b_proj": (4, 3)}, {}),
    ],
)
def test_an_adapter_beside_its_base_is_merged(tmp_path, family, modules, options):
    peer = small_model(family)
    peer.save_pretrained(tmp_path)
    adapt(peer, tmp_path, modules, **options)
    assert_loads_as(tmp_path, peer, adapter=tmp_path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen2_5_vl"])
@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("model.language_model.layers.0.mlp.up_proj", True),
        (r"language_model\..*up_proj", True),
        ("layers.0.mlp.up_proj", True),
        ("model.layers.0.mlp.up_proj", False),  # our name for it, which PEFT never saw
    ],
)
def test_patterns_match_the_names_that_peft_saw(saved, tmp_path, family, pattern, matches):
    peer, modules = (
        small_model(family),
        {"model.language_model.layers.0.mlp.up_proj": (2, 32) if matches else (4, 3)},
    )
    adapt(peer, tmp_path, modules, rank_pattern={pattern: 2}, alpha_pattern={pattern: 64})
    assert_loads_as(saved(family)[1], peer, adapter=tmp_path)


def test_patterns_do_not_see_a_trainers_wrappers(saved, tmp_path):
    peer = small_model("qwen3")
    adapt(peer, tmp_path, {QUERY: (4, 16)}, alpha_pattern={QUERY: 64})
    stored = load_file(tmp_path / ADAPTER)
    wrapped = {name.replace(".1.", ".1._checkpoint_wrapped_module."): x.clone() for name, x in stored.items()}
    save_file(wrapped, tmp_path / ADAPTER)
    assert_loads_as(saved("qwen3")[1], peer, adapter=tmp_path)


@pytest.mark.parametrize("weights", ["single", "shards", "named"])
@pytest.mark.parametrize("changes", [{}, {"lora_bias": True}])
def test_weights_beside_an_adapter_are_ambiguous(saved, tmp_path, weights, changes):
    merged = small_model("qwen3").requires_grad_(False)
    merged.get_submodule(QUERY).weight.mul_(2)
    merged.save_pretrained(tmp_path, max_shard_size="60KB" if weights == "shards" else "1GB")
    if weights == "named":
        (tmp_path / WEIGHTS).rename(tmp_path / "tuned.safetensors")
        edit_json(tmp_path / CONFIG, transformers_weights="tuned.safetensors")
    base = str(saved("qwen3")[1])
    adapt(small_model("qwen3"), tmp_path, {QUERY: (4, 3)}, base_model_name_or_path=base, **changes)
    with pytest.raises(ValueError, match=f"{re.escape(f'adapter={str(tmp_path)!r}')}.* or adapter=False"):
        models.load(tmp_path)
    assert_loads_as(tmp_path, merged, adapter=False)


def test_any_adapter_goes_onto_any_base(saved, tmp_path):
    plain, base = saved("qwen3")
    peer, own, other = small_model("qwen3"), tmp_path / "own", tmp_path / "other"
    adapt(peer, other, {QUERY: (4, 3)}, base_model_name_or_path="owner/unused")
    (other / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert_loads_as(base, peer, adapter=other)
    assert models.load(base, adapter=str(other), device="meta").stop_token_ids == (9,)
    assert_loads_as(base, plain, adapter=False)
    adapt(small_model("qwen3"), shutil.copytree(base, own), {DOWN: (4, 3)})
    assert_loads_as(own, peer, adapter=other)


def test_the_adapter_argument_on_an_adapter_alone(saved, tmp_path):
    (plain, base), peer = saved("qwen3"), small_model("qwen3")
    adapt(peer, tmp_path, {QUERY: (4, 3)}, base_model_name_or_path=str(base))
    assert_loads_as(tmp_path, plain, adapter=False)
    assert_loads_as(tmp_path, peer, adapter=f"{tmp_path}/.")
    with pytest.raises(ValueError, match="two are not stacked"):
        models.load(tmp_path, adapter=shutil.copytree(tmp_path, tmp_path.with_name("second")))


def test_a_bad_adapter_argument(saved, tmp_path):
    for adapter in (True, 0, ""):
        with pytest.raises(ValueError, match=f"adapter must be a folder, .* got {adapter!r}"):
            models.load(saved("qwen3")[1], adapter=adapter)
    with pytest.raises(FileNotFoundError, match=r"has no adapter_config\.json"):
        models.load(saved("qwen3")[1], adapter=tmp_path)


def test_sixteen_bit_weights_do_not_round_the_update(tmp_path):
    small_model("qwen3").bfloat16().save_pretrained(tmp_path)
    peer = small_model("qwen3")
    peer.load_state_dict(models.load(tmp_path).state_dict())
    adapt(peer, tmp_path, {QUERY: (4, 3), "model.layers.2.mlp.up_proj": (4, 3)})
    model, ids = models.load(tmp_path, adapter=tmp_path), padded_batch(12)[0]
    cache = model.new_cache()
    assert_same_logits(torch.cat([model(x, cache=cache) for x in ids.split(1, 1)], 1), peer(ids).logits)
    narrow = models.load(tmp_path, dtype=torch.bfloat16, adapter=tmp_path)
    assert {parameter.dtype for parameter in narrow.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_alone_loads_the_base_that_it_names(saved, tmp_path, with_config):
    peer = small_model("qwen3")
    adapt(peer, tmp_path, {QUERY: (4, 3)}, base_model_name_or_path=str(saved("qwen3")[1]), revision="main")
    if with_config:  # as some trainers save it
        peer.config.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert_loads_as(tmp_path, peer)
    assert models.load(tmp_path, device="meta").stop_token_ids == (9,)


def test_an_adapter_on_the_hub_goes_onto_its_named_base(saved, tmp_path, monkeypatch):
    peer = small_model("qwen3")
    peer.save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{QUERY}.weight": torch.ones(80, 48)})  # as if merged already
    adapt(peer, tmp_path, {QUERY: (4, 3)}, base_model_name_or_path="owner/base", revision="v2")
    hub = {("owner/tuned", "v1"): tmp_path, ("owner/base", "v2"): saved("qwen3")[1]}
    monkeypatch.setattr(
        "models.loading.source.snapshot_download", lambda name, revision, **_: hub[name, revision]
    )
    assert_loads_as("owner/tuned", peer, revision="v1")
    assert_loads_as("owner/base", peer, revision="v2", adapter=tmp_path)
    hub["owner/tuned", None] = tmp_path
    assert_loads_as("owner/base", peer, revision="v2", adapter="owner/tuned")

    merged = small_model("qwen3").requires_grad_(False)
    merged.get_submodule(QUERY).weight.fill_(1)
    assert_loads_as("owner/tuned", merged, adapter=False)
    edit_json(tmp_path / SETTINGS, base_model_name_or_path="owner/tuned")
    with pytest.raises(ValueError, match="has both weights and an adapter"):
        models.load("owner/tuned")


def test_weights_on_the_hub_count_before_they_are_downloaded(saved, tmp_path, monkeypatch):
    shutil.copy(saved("qwen3")[1] / CONFIG, tmp_path)
    adapt(small_model("qwen3"), tmp_path, {QUERY: (4, 3)}, base_model_name_or_path=str(saved("llama")[1]))
    listed = [WEIGHTS]
    monkeypatch.setattr("models.loading.source.snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr("models.loading.source.list_repo_files", lambda *_, **__: listed)
    assert models.load("owner/tuned", adapter=False, device="meta").config.model_type == "qwen3"
    listed.clear()
    with pytest.raises(OSError, match="did not list the files"):
        models.load("owner/tuned", adapter=False, device="meta")


def settings(**changes):
    return lambda folder: edit_json(folder / SETTINGS, **changes)


def tensors(stored):
    return lambda folder: save_file(stored, folder / ADAPTER)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (settings(peft_type="IA3"), "'LORA', got 'IA3'"),
        (settings(use_dora=True), r"need .*'lora_magnitude_vector': \[80\]"),
        (settings(lora_bias=True), "sets lora_bias to True.* merge_and_unload"),
        (settings(init_lora_weights="pissa"), "init_lora_weights to 'pissa'"),
        (settings(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
        (settings(target_parameters="gate_up_proj"), "target_parameters .* must be a list of names"),
        (settings(arrow_config={"top_k": 2}), "arrow_config"),
        (settings(r=8), r"shapes {'lora_A': \[4, 48\], .* need {'lora_A': \[8, 48\]"),
        (settings(lora_alpha="16"), "lora_alpha .* got '16'"),
        (settings(rank_pattern={"(": 2}), "regular expressions"),
        (settings(base_model_name_or_path=None), "base_model_name_or_path None"),
        (lambda folder: settings(base_model_name_or_path=f"{folder}/.")(folder), "holds an adapter too"),
        (tensors({}), "no LoRA matrices"),
        (tensors({FACTOR: torch.ones(0)}), r"shapes {'lora_A': \[0\]}"),
        (tensors({"embed_tokens.trainable_tokens_delta": torch.ones(1, 48)}), "must list the tokens"),
        (tensors({FACTOR.replace(".1.", ".7."): torch.ones(4, 48)}), r"layers\.7.* fits no weight"),
        (lambda folder: (folder / ADAPTER).rename(folder / "adapter_model.bin"), "never read"),
        (lambda folder: (folder / SETTINGS).rename(folder / CONFIG), "but no adapter_config.json"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused(saved, tmp_path, damage, message):
    adapt(small_model("qwen3"), tmp_path, {QUERY: (4, 3)}, base_model_name_or_path=str(saved("qwen3")[1]))
    damage(tmp_path)
    with pytest.raises((ValueError, OSError), match=message):
        models.load(tmp_path)
