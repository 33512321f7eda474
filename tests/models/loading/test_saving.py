"""`save_pretrained` writes what `load` and transformers open, and never damages what a folder holds."""

import copy
import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import models
from models.loading import memory
from models.loading.saving import shards, writer
from tests.support.checkpoints import (
    DECODERS,
    STATEFUL,
    VISION,
    assert_same_logits,
    mended,
    randomize,
    small_config,
)
from tests.support.folders import CONFIG, INDEX, UP, WEIGHTS, edit_json
from tests.support.ranks import on_ranks

IDS = torch.arange(3, 43, 3)[None]
GENERATION = "generation_config.json"


def new_model(family="llama", **options):
    return randomize(models.from_config(small_config(family), **options)).requires_grad_(False)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def assert_saves(model, folder):
    """Return the model that `load` makes of it, and transformers' own."""
    before, expected = model.config.to_dict(), model(IDS)
    model.save_pretrained(folder)
    assert model.config.to_dict() == before
    loaded = models.load(folder)
    assert torch.equal(loaded(IDS), expected)
    has_tower = "text_config" in json.loads((folder / CONFIG).read_text())
    kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    peer, outcome = kind.from_pretrained(folder, output_loading_info=True)
    assert not outcome["unexpected_keys"] and all("visual" in name for name in outcome["missing_keys"])
    assert peer.config.architectures == [type(peer).__name__]
    assert_same_logits(mended(peer, peer.config)(IDS).logits, expected)
    return loaded, peer


@pytest.mark.parametrize("family", [*DECODERS, *STATEFUL, *VISION])
def test_every_family_opens_in_both_with_its_scaling_rule(family, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    model = new_model(family, rope_scaling={"rope_type": "yarn", "factor": 2.0, "rope_theta": 300.0})
    loaded, _ = assert_saves(model, tmp_path)
    assert (tmp_path / INDEX).exists()
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("family", ["mistral", "ministral", "qwen2", "qwen2_moe", "qwen3_moe", "qwen2_5_vl"])
def test_a_window_goes_into_the_config(family, tmp_path):
    assert assert_saves(new_model(family, window=3), tmp_path)[0].model.windows == [3, 3, 3]


def test_a_window_is_switched_on(tmp_path):
    config = small_config("qwen3", use_sliding_window=False)
    assert_saves(randomize(models.from_config(config, window=4)).requires_grad_(False), tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"window": 3}, "window=3 cannot be saved"),
        ("deepseek_v3", {"window": 3}, "window=3 cannot be saved"),
        ("qwen3_next", {"window": 3}, "window=3 cannot be saved"),
        ("qwen2", {"window": 9}, r"window=9 cannot be saved.*\[9, 5, 5\]"),
        ("mistral", {"keep_first": 2}, "keep_first=2 cannot be saved"),
        ("llama", {"cache_dtype": torch.float16}, "cache_dtype=torch.float16 cannot be saved"),
        ("llama", {"device": "meta"}, "on the meta device"),
    ],
)
def test_what_no_checkpoint_can_say_is_refused(family, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.from_config(small_config(family), **options).save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_a_model_that_no_longer_fits_its_config_is_refused(tmp_path):
    model = new_model()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    with pytest.raises(ValueError, match=f"no longer fits its config.*{UP}"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_the_config_says_whether_the_head_is_tied_now(family, tmp_path):
    model = new_model(family)
    embedding, tied = model.model.embed_tokens.weight, not model.config.tie_word_embeddings
    model.lm_head.weight = embedding if tied else torch.nn.Parameter(embedding * 2, requires_grad=False)
    assert assert_saves(model, tmp_path)[0].config.tie_word_embeddings == tied


def test_wrappers_shared_layers_and_copies(tmp_path):
    model = pickle.loads(pickle.dumps(copy.deepcopy(new_model())))
    layers = model.model.layers
    layers[1].mlp = layers[0].mlp
    expected = model(IDS)
    layers[0], layers[2] = checkpoint_wrapper(layers[0]), torch.compile(layers[2], backend="eager")
    torch.compile(model, backend="eager").save_pretrained(tmp_path)
    assert torch.equal(models.load(tmp_path)(IDS), expected)


def test_a_merged_adapter_keeps_its_precision(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    new_model(dtype=torch.bfloat16).save_pretrained(base)
    assert json.loads((base / CONFIG).read_text())["dtype"] == "bfloat16"
    adapter.mkdir()
    settings = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(base)}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    factors = {"lora_A.weight": torch.randn(2, 48) / 30, "lora_B.weight": torch.randn(72, 2) / 30}
    factors = {UP.removesuffix("weight") + name: x for name, x in factors.items()}
    save_file(factors, adapter / "adapter_model.safetensors")
    model = models.load(adapter)
    assert_saves(model, tmp_path / "merged")
    with pytest.raises(ValueError, match="holds an adapter"):
        model.save_pretrained(adapter)


def test_stop_tokens_and_sampling_defaults(tmp_path):
    models.from_config(small_config("llama", eos_token_id=2)).save_pretrained(tmp_path)
    edit_json(tmp_path / GENERATION, eos_token_id=5, do_sample=True, temperature=0.6)
    model = models.load(tmp_path)
    model.stop_token_ids += (7,)
    loaded, peer = assert_saves(model, tmp_path / "copy")
    assert loaded.stop_token_ids == (2, 5, 7) and peer.generation_config.eos_token_id == [2, 5, 7]
    assert (peer.generation_config.temperature, peer.generation_config.pad_token_id) == (0.6, 0)
    model.stop_token_ids = (7,)
    with pytest.raises(ValueError, match=r"stop_token_ids=\(7,\).*eos_token_id 2"):
        model.save_pretrained(tmp_path)


def test_saving_over_mapped_weights_removes_only_stale_files(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 100_000)
        new_model().save_pretrained(tmp_path)
    for name in ("tokenizer.json", "quantize_config.json"):
        (tmp_path / name).write_text("{}")
    monkeypatch.setattr(memory, "free_bytes", lambda: 0)
    model = models.load(tmp_path)
    model.model.norm.weight.data = model.model.norm.weight * 2
    loaded, _ = assert_saves(model, tmp_path)
    assert torch.equal(model(IDS), loaded(IDS))
    assert set(contents(tmp_path)) == {CONFIG, GENERATION, WEIGHTS, "tokenizer.json"}
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_vision_tower_is_not_overwritten(saved, tmp_path):
    source = shutil.copytree(saved("qwen3_vl")[1], tmp_path / "source")
    model = models.load(source)
    with pytest.raises(ValueError, match=r"would lose model\.visual\."):
        model.save_pretrained(source)
    for _ in range(2):
        assert assert_saves(model, tmp_path / "text")[1].config.vision_config.depth == 1


def test_bad_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "file").touch()
    model = new_model()
    for folder, message in (
        (3, "got 3"),
        (tmp_path / "file", "is a file"),
        (tmp_path / "hub/x", "Hub's cache"),
    ):
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(folder)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(writer, "save_file", OSError), (os, "fsync", OSError), (Path, "rename", KeyboardInterrupt)],
)
def test_a_failure_at_any_file_leaves_the_folder_as_it_was(owner, name, error, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 150_000)
    new_model("mistral").save_pretrained(tmp_path)
    model, before, original = new_model(), contents(tmp_path), getattr(owner, name)
    for count in itertools.count(1):
        calls = itertools.count(1)

        def failing(*arguments, calls=calls, count=count, **options):
            original(*arguments, **options)
            if next(calls) == count:
                raise error

        monkeypatch.setattr(owner, name, failing)
        try:
            model.save_pretrained(tmp_path)
            break
        except error:
            assert contents(tmp_path) == before
    assert count > 2 and torch.equal(models.load(tmp_path)(IDS), model(IDS))


def save_on_a_rank(mesh, folder):
    from torch.distributed.fsdp import fully_shard

    model = new_model("qwen2")
    expected = model(IDS)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.save_pretrained(folder)
    loaded = models.load(folder)
    assert torch.equal(loaded(IDS), expected) and loaded.config.tie_word_embeddings
    with pytest.raises((ValueError, OSError), match=r"is a file|first rank"):
        model.save_pretrained(folder / CONFIG)
    with pytest.raises(ValueError, match="device_mesh="):
        models.load(folder, device_mesh=mesh).save_pretrained(folder)


def test_fsdp_is_gathered_and_a_split_model_is_refused(tmp_path):
    on_ranks(save_on_a_rank, 2, tmp_path, tmp_path / "model")
