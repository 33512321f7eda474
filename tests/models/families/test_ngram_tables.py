"""Qwen4's n-gram tables stay on the host as they are stored, also in the form of the FP8 release."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import models
from layers.quantization import tensor as quantized_tensor
from models.loading import assign, safetensors_io
from tests.support.adapters import trained_by_peft
from tests.support.checkpoints import assert_same_logits, padded_batch, small_config, small_model
from tests.support.decoding import in_chunks
from tests.support.folders import CONFIG, WEIGHTS, assert_loads_as, edit_json, edit_tensors
from tests.support.quantized import codes_of

FP8 = torch.float8_e4m3fn
RELEASE = {"quant_method": "fp8", "weight_block_size": [8, 32], "modules_to_convert": ["ngram_embedding"]}


def shards_of(model):
    return {name: x for name, x in model.named_parameters() if ".shard_" in name}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A multimodal `qwen4_exp` whose tables have one scale each, and whose experts have one a block."""
    folder, peer = tmp_path_factory.mktemp("release"), small_model("qwen4_exp", ple_embed_dim=128)
    peer.save_pretrained(folder)
    stored, values = {}, {}
    for name, tensor in load_file(folder / WEIGHTS).items():
        if ".shard_" in name:
            scale = torch.tensor([0.0123 if ".layers.0." in name else 0.0071])
            stored |= {name: (tensor / scale).to(FP8), name.partition("shard_")[0] + "weight_scale": scale}
        elif ".experts." in name:
            scale = 1 + torch.rand(*tensor.shape[:-2], -(-tensor.shape[-2] // 8), -(-tensor.shape[-1] // 32))
            stored |= {name: tensor.to(FP8), f"{name}_scale_inv": scale}
            scale = scale.repeat_interleave(8, -2).repeat_interleave(32, -1)
            scale = scale[..., : tensor.shape[-2], : tensor.shape[-1]]
        else:
            continue
        values[name] = stored[name].float() * scale
    edit_tensors(folder, values)
    peer = type(peer).from_pretrained(shutil.copytree(folder, tmp_path_factory.mktemp("plain") / "plain"))
    edit_tensors(folder, stored)
    edit_json(folder / CONFIG, quantization_config=RELEASE)
    return peer.requires_grad_(False), folder


def test_the_fp8_release_expands_only_the_rows_that_it_reads(release, monkeypatch):
    (peer, folder), ids, decoded = release, padded_batch(12)[0], []
    decode = quantized_tensor.decode
    monkeypatch.setattr(quantized_tensor, "decode", lambda *x: decoded.append(x[1].shape) or decode(*x))
    model = models.load(folder)
    assert not decoded and {x.code for x in shards_of(model).values()} == {"fp8"}
    model.model.layers[0].ple.ple_embedding.ngram_embedding(torch.tensor([0, 1, 100]), torch.float32)
    assert decoded == [(2, 32), (1, 32)]
    assert_same_logits(in_chunks(model, ids, [7, 1, 1, 1, 1, 1], cache=model.new_cache()), peer(ids).logits)


@pytest.mark.parametrize("options", [{"dtype": torch.float16}, {"quantize": "int4"}])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_table_stays_mapped_and_goes_to_no_device(release, saved, monkeypatch, is_fp8, options):
    folder, read, mapped = release[1] if is_fp8 else saved("qwen4_moe")[1], safetensors_io.read_tensors, {}
    monkeypatch.setattr(safetensors_io, "read_tensors", lambda *x: mapped.update(read(*x)) or mapped)
    monkeypatch.setattr("models.loading.memory.free_bytes", lambda: 0)
    monkeypatch.setattr(assign, "_SMALL_BYTES", 0)
    monkeypatch.setattr(assign, "placed", lambda tensor, dtype, *_: tensor.to("meta", dtype))
    model = models.load(folder, **options)
    assert {name for name, x in model.named_parameters() if not x.is_meta} == set(shards_of(model))
    addresses = {getattr(x, "codes", x).data_ptr() for x in shards_of(model).values()}
    assert addresses == {x.data_ptr() for name, x in mapped.items() if ".shard_" in name}


def test_a_table_that_is_to_train_goes_with_the_other_weights(monkeypatch):
    monkeypatch.setattr(assign, "placed", lambda tensor, dtype, *_: tensor.to("meta", dtype))
    assert all(x.is_meta for x in models.from_config(small_config("qwen4_moe")).parameters())


def test_an_adapter_on_the_fp8_release_leaves_its_tables_as_stored(release, tmp_path):
    assert_loads_as(tmp_path, trained_by_peft(*release, tmp_path, target_modules="all-linear"))
    assert {x.code for x in shards_of(models.load(tmp_path)).values()} == {"fp8"}


def test_an_fp8_table_is_saved_as_it_is(release, tmp_path):
    original = models.load(release[1])
    original.save_pretrained(tmp_path)
    assert codes_of(models.load(tmp_path)) == codes_of(original)
    assert_loads_as(tmp_path, release[0])


def test_an_fp8_table_is_one_operator_in_a_graph(release, graphs):
    peer, model = release[0].model.language_model, models.load(release[1]).model
    theirs, ours = (x.layers[0].ple.ple_embedding.ngram_embedding for x in (peer, model))
    rows = torch.randint(ours.rows, (2, 9))
    found = torch.compile(ours, backend=graphs, fullgraph=True)(rows, torch.float32)
    assert torch.equal(found, theirs(rows)) and "ropewalk.look_up" in graphs.seen[0].code


def test_an_fp8_table_in_one_piece_among_float_weights(tmp_path):
    """transformers saves this after it has dequantized the release."""
    peer, stored = small_model("qwen4_moe").requires_grad_(False), {}
    peer.save_pretrained(tmp_path, save_original_format=False)
    for name, table in peer.named_parameters():
        if name.endswith("ngram_embedding.weight"):
            stored |= {name: (table * 50).to(FP8), f"{name}_scale": torch.tensor([0.02])}
            table.copy_(stored[name].float() * 0.02)
    edit_tensors(tmp_path, stored)
    assert_loads_as(tmp_path, peer)
    edit_tensors(tmp_path, {max(stored): torch.ones(5)})
    with pytest.raises(ValueError, match=r"weight_scale must be one scale for all shards, got \[5\]"):
        models.load(tmp_path)
    edit_tensors(tmp_path, {max(stored): None})
    with pytest.raises(ValueError, match=r"shard_0\.weight is stored as torch.float8_e4m3fn"):
        models.load(tmp_path)
