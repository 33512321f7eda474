"""Which weights are read into memory and which stay mapped, and what counts as free memory."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

import models
from models.loading import memory
from tests.support.adapters import QUERY, adapt
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model
from tests.support.folders import WEIGHTS
from tests.support.quantized import quantize

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def mappings_of(folder):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    return [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]


def assert_outlives_its_files(folder, **options):
    model, ids = models.load(folder, **options), padded_batch(12)[0]
    expected = model(ids)
    assert not mappings_of(folder)  # asked first, since a truncated mapping would end the process
    for path in folder.glob("*.safetensors"):
        path.write_bytes(b"")
    assert torch.equal(model(ids), expected)
    return model


@pytest.mark.parametrize("family", ["qwen2", "qwen4_moe", "deepseek_v4"])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"quantize": "int8"}])
@pytest.mark.parametrize("shard_size", ["60KB", "1GB"])
def test_a_folder_may_be_overwritten(saved, tmp_path, family, options, shard_size):
    saved(family)[0].save_pretrained(tmp_path, max_shard_size=shard_size)
    model = assert_outlives_its_files(tmp_path, **options)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings


@pytest.mark.parametrize("method", ["compressed", "gptq"])
def test_a_quantized_folder_may_be_overwritten(tmp_path, method):
    quantize(small_model("llama", hidden_size=64, intermediate_size=96), tmp_path / "made", method)
    assert_outlives_its_files(shutil.copytree(tmp_path / "made", tmp_path / "loaded"))


def test_an_adapter_may_be_overwritten_even_if_its_base_stays_mapped(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 0)
    peer, ids = small_model("qwen3"), padded_batch(12)[0]
    whole = ["lm_head.weight", "model.norm.weight"]
    adapt(peer, tmp_path, {QUERY: (4, 3)}, whole, base_model_name_or_path=str(saved("qwen3")[1]))
    assert_same_logits(assert_outlives_its_files(tmp_path)(ids), peer(ids).logits)


def test_a_model_is_saved_over_its_own_file(saved, tmp_path):
    folder, ids = shutil.copytree(saved("llama")[1], tmp_path / "model"), padded_batch(12)[0]
    model = models.load(folder)
    assert not mappings_of(folder)
    with (folder / WEIGHTS).open("wb") as file:
        file.write(save(model.state_dict()))
    assert_same_logits(models.load(folder)(ids), saved("llama")[0](ids).logits)


@pytest.mark.parametrize("reason", ["too large", "the Hub's cache"])
def test_mapped_weights_are_never_written_back(saved, tmp_path, monkeypatch, reason):
    peer = saved("deepseek_v3")[0]
    peer.save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=False)
    if reason == "too large":
        needed = 2 * sum(tensor.nbytes for tensor in peer.state_dict().values())
        monkeypatch.setattr(memory, "free_bytes", lambda: needed)
        model = models.load(tmp_path)
        assert not mappings_of(tmp_path)
        monkeypatch.setattr(memory, "free_bytes", lambda: needed - 1)
    else:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path.parent))
    files, model = {path: path.read_bytes() for path in tmp_path.iterdir()}, models.load(tmp_path)
    mapped = mappings_of(tmp_path)
    for parameter in model.parameters():
        assert any(parameter.data_ptr() in addresses for addresses in mapped)
        parameter.zero_()
    assert all(path.read_bytes() == content for path, content in files.items())


CACHED = "anon 7\nactive_file 100\ninactive_file 200\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"self/cgroup": "0::/\n", "memory.max": "max", "memory.current": "1", "memory.stat": CACHED}, 8192),
        (  # the limit is that of a group further up
            {"self/cgroup": "0::/pod/job\n", "pod/memory.max": "5000\n", "pod/memory.current": "4000\n",
             "pod/memory.stat": CACHED},
            1300,
        ),
        (  # the first version, in a container that sees its own group as the root
            {"self/cgroup": "4:memory:/docker/1\n0::/\n", "memory/memory.limit_in_bytes": "3000\n",
             "memory/memory.usage_in_bytes": "1000\n",
             "memory/memory.stat": CACHED + "total_active_file 10\ntotal_inactive_file 20\n"},
            2030,
        ),
    ],
)  # fmt: skip
def test_free_memory_is_within_the_limits_of_a_container(tmp_path, monkeypatch, files, expected):
    for name, text in {"meminfo": "MemFree:   1 kB\nMemAvailable:   8 kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.free_bytes() == expected
