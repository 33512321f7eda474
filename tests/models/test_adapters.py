"""LoRA adapters in PEFT's format, against transformers with the low-rank path added by hooks."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import models
from tests.checkpoints import assert_same_logits, padded_batch, small_model
from tests.models.folders import CONFIG, assert_loads_as, edit_json, edit_tensors

SETTINGS, ADAPTER = "adapter_config.json", "adapter_model.safetensors"
QUERY, DOWN = "model.layers.1.self_attn.q_proj", "model.layers.0.mlp.down_proj"
FACTOR = f"base_model.model.{QUERY}.lora_A.weight"


def adapt(peer, folder, modules, whole=(), **settings):
    """Trains nothing, but changes `peer` and saves the adapter. `modules` gives each one's rank and scale."""
    tensors = {name: peer.get_parameter(name).data.add_(0.3).clone() for name in whole}
    for name, (rank, scale) in modules.items():
        module = peer.get_submodule(name)
        if isinstance(module, nn.Embedding):
            a, b = torch.randn(rank, module.num_embeddings) / 9, torch.randn(module.embedding_dim, rank) / 9
            tensors |= {f"{name}.lora_embedding_A": a, f"{name}.lora_embedding_B": b}
            tensors[f"{name}.base_layer.weight"] = module.weight.data.clone()
            module.register_forward_hook(lambda _, x, y, a=a, b=b * scale: y + a.T[x[0]] @ b.T)
        else:
            a, b = torch.randn(rank, module.in_features) / 9, torch.randn(module.out_features, rank) / 9
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            module.register_forward_hook(lambda _, x, y, a=a, b=b * scale: y + x[0] @ a.T @ b.T)
    folder.mkdir(exist_ok=True)
    save_file({f"base_model.model.{name}": x for name, x in tensors.items()}, folder / ADAPTER)
    plain = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "use_dora": False, "loftq_config": {}}
    (folder / SETTINGS).write_text(json.dumps({**plain, "base_model_name_or_path": None, **settings}))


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
    assert_loads_as(tmp_path, peer)


def test_sixteen_bit_weights_do_not_round_the_update(tmp_path):
    small_model("qwen3").bfloat16().save_pretrained(tmp_path)
    peer = small_model("qwen3")
    peer.load_state_dict(models.load(tmp_path).state_dict())
    adapt(peer, tmp_path, {QUERY: (4, 3), "model.layers.2.mlp.up_proj": (4, 3)})
    model, ids = models.load(tmp_path), padded_batch(12)[0]
    cache = model.new_cache()
    assert_same_logits(torch.cat([model(x, cache=cache) for x in ids.split(1, 1)], 1), peer(ids).logits)
    narrow = models.load(tmp_path, dtype=torch.bfloat16)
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
    monkeypatch.setattr("models.source.snapshot_download", lambda name, revision, **_: hub[name, revision])
    assert_loads_as("owner/tuned", peer, revision="v1")


def settings(**changes):
    return lambda folder: edit_json(folder / SETTINGS, **changes)


def tensors(stored):
    return lambda folder: save_file(stored, folder / ADAPTER)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (settings(peft_type="IA3"), "'LORA', got 'IA3'"),
        (settings(use_dora=True), "sets use_dora to True.* merge_and_unload"),
        (settings(init_lora_weights="pissa"), "init_lora_weights to 'pissa'"),
        (settings(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
        (settings(target_parameters=["gate_up_proj"]), "target_parameters"),
        (settings(arrow_config={"top_k": 2}), "arrow_config"),
        (settings(r=8), r"shapes \[\[80, 4\], \[4, 48\]\], .* rank 8"),
        (settings(lora_alpha="16"), "lora_alpha .* got '16'"),
        (settings(rank_pattern={"(": 2}), "regular expressions"),
        (settings(base_model_name_or_path=None), "base_model_name_or_path None"),
        (lambda folder: settings(base_model_name_or_path=f"{folder}/.")(folder), "holds an adapter too"),
        (tensors({}), "no LoRA matrices"),
        (tensors({FACTOR: torch.ones(0)}), r"shapes \[\[0\]\]"),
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
