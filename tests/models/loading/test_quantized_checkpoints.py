"""Whole quantized checkpoints against their expanded selves: families, ranks, adapters and the command.

The packers here take any shape. `test_formats.py` holds the readers to the makers' own.
"""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import models
from layers.backends.cpu import native
from layers.cache.protocol import open_step
from tests.support.adapters import DOWN, QUERY, adapt
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model
from tests.support.command import tokenizer  # noqa: F401
from tests.support.decoding import in_chunks
from tests.support.folders import CONFIG, INDEX, UP, WEIGHTS, assert_loads_as, edit_json, edit_tensors
from tests.support.quantized import LINEAR, codes_of, quantize
from tests.support.ranks import on_ranks, stored_bytes

pytestmark = pytest.mark.usefixtures("unrounded_inputs")


@pytest.mark.parametrize(
    ("family", "method", "also"),
    [
        ("llama", "gptq", "lm_head"),
        ("qwen2", "compressed", "embed_tokens"),  # tied
        ("qwen2_moe", "awq", "gate"),  # routers, and the shared expert's gate of one row
        ("deepseek_v3", "gptq", "gate"),
        ("qwen3_5", "awq", "nothing"),  # multimodal
        ("qwen4_moe", "compressed", r"shard_\d"),
        ("deepseek_v4", "compressed", "head"),
    ],
)
def test_a_checkpoint_equals_transformers_on_its_values(saved, tmp_path, family, method, also):
    peer = quantize(saved(family)[0], tmp_path, method, rf"{LINEAR}|.*{also}\.weight")
    model, ids = models.load(tmp_path), padded_batch(12)[0]
    assert_same_logits(in_chunks(model, ids, [8, 1, 1, 1, 1], cache=model.new_cache()), peer(ids).logits)
    projections = {
        name for name in model.state_dict() if re.search(r"\.(q|o|up|kv_b|o_a)_proj\.weight", name)
    }
    assert {codes_of(model).get(name) for name in projections} == {"int4"}
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings


def test_parts_in_different_shards(saved, tmp_path):
    peer = quantize(saved("qwen3_moe")[0], tmp_path, "gptq")
    tensors = {name: x.clone() for name, x in load_file(tmp_path / WEIGHTS).items()}
    (tmp_path / WEIGHTS).unlink()
    shards = {name: f"{i % 3}.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / INDEX).write_text("{}")
    edit_json(tmp_path / INDEX, weight_map=shards)
    assert_loads_as(tmp_path, peer)


@pytest.mark.parametrize("block", [None, [4, 32]])
def test_stacked_fp8_experts(tmp_path, block):
    peer, stored = small_model("qwen3_moe").requires_grad_(False), {}
    peer.save_pretrained(tmp_path, save_original_format=False)
    for name, stack in peer.named_parameters():
        if ".experts." in name:
            (experts, rows, columns), (high, wide) = stack.shape, block or stack.shape[1:]
            scales = 1 + torch.rand(experts, rows // high, -(-columns // wide))
            stored |= {name: stack.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            stack.copy_(stored[name].float() * scales.kron(torch.ones(1, high, wide))[..., :columns])
    edit_tensors(tmp_path, stored)
    edit_json(tmp_path / CONFIG, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_loads_as(tmp_path, peer)


def test_an_embedding_of_gptq_is_refused(saved, tmp_path):
    quantize(saved("llama")[0], tmp_path, "gptq", ".*embed_tokens.weight")
    with pytest.raises(ValueError, match=r"embed_tokens\.qweight is grouped across tokens"):
        models.load(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("method", "mappings"), [("compressed", 2), ("awq", 1)])
def test_codes_stay_mapped_or_their_mapping_ends(tmp_path, monkeypatch, method, mappings):
    monkeypatch.setattr("models.loading.memory.free_bytes", lambda: 0)
    quantize(small_model("llama", hidden_size=64, intermediate_size=96), tmp_path, method)
    model = models.load(tmp_path)
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path / WEIGHTS) in line
    ]
    mapped = [range(*(int(address, 16) for address in line.split()[0].split("-"))) for line in lines]
    assert len(mapped) == mappings
    assert any(model.get_parameter(UP).codes.data_ptr() in x for x in mapped) == (method == "compressed")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_activations(saved, tmp_path, dtype):
    peer, ids = quantize(saved("qwen3")[0], tmp_path, "gptq"), padded_batch(12)[0]
    model, expected = models.load(tmp_path, dtype=dtype), peer(ids).logits
    assert codes_of(model) and {weight.dtype for weight in model.parameters()} == {dtype}
    assert (model(ids) - expected).norm() < 1.5 * (peer.to(dtype)(ids).logits - expected).norm()


def test_a_hook_sees_the_channels_in_their_own_order(saved, tmp_path):
    peer, ids = quantize(saved("llama")[0], tmp_path, "gptq"), padded_batch(6)[0]
    model = models.load(tmp_path)
    for each in (model, peer):
        each.get_submodule(DOWN).register_forward_hook(
            lambda own, x, y: y + F.linear(x[0].flip(-1), own.weight)
        )
    assert_same_logits(in_chunks(model, ids, [1] * 6, cache=model.new_cache()), peer(ids).logits)


def test_an_adapter_expands_only_the_matrices_that_it_changes(saved, tmp_path):
    peer = quantize(saved("qwen3")[0], tmp_path, "gptq")
    before = codes_of(models.load(tmp_path))
    adapt(peer, tmp_path, {QUERY: (4, 3), DOWN: (4, 3)})
    assert_loads_as(tmp_path, peer, adapter=tmp_path)
    after = codes_of(models.load(tmp_path, adapter=tmp_path))
    assert before.keys() - after.keys() == {f"{QUERY}.weight", f"{DOWN}.weight"}
    again = codes_of(models.load(tmp_path, quantize="int8", adapter=tmp_path))
    assert (again[f"{QUERY}.weight"], again[UP]) == ("int8", "int4")


def compare_with_one_rank(mesh, loads):
    native.kernels.use_instruction_set(native.kernels.instruction_sets()[-1])  # It rounds no inputs.
    for folder, code in loads:
        torch.manual_seed(0)
        whole, ids = models.load(folder, quantize=code), padded_batch(12)[0]
        part = models.load(folder, quantize=code, device_mesh=mesh)
        assert_same_logits(in_chunks(part, ids, [8, 1, 1, 1, 1], cache=part.new_cache()), whole(ids))
        assert codes_of(part).items() <= codes_of(whole).items() and len(codes_of(part)) > 10
        assert stored_bytes(part) < stored_bytes(whole)


def test_ranks_equal_one_process(saved, tmp_path):
    """Groups of 32 straddle the ranks, whose shares are 24 and 36 columns."""
    published = {"llama": "gptq", "deepseek_v3": "awq", "qwen3_5_moe": "compressed"}
    for family, method in published.items():
        quantize(saved(family)[0], tmp_path / family, method)
    loads = [(tmp_path / family, None) for family in published] + [(saved("qwen2_moe")[1], "int4")]
    on_ranks(compare_with_one_rank, 2, tmp_path, loads)


@pytest.mark.parametrize(
    ("family", "method"),
    [("qwen2_moe", "gptq"), ("qwen3_5", "awq"), ("deepseek_v4", "compressed"), ("qwen4_moe", None)],
)
def test_check_and_explain(in_process, tmp_path, tokenizer, family, method):
    peer = small_model(family, vocab_size=len(tokenizer))
    quantize(peer, tmp_path, method) if method else peer.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = "--prompt", "Why is rope twisted?", "--max-new-tokens", 4, "--check", "--explain"
    if method == "gptq":
        adapt(peer, tmp_path, {QUERY: (4, 3)})
        flags += "--adapter", tmp_path
    notes = in_process("--model", tmp_path, *flags, *(() if method else ("--quantize", "int4"))).err
    assert "on ropewalk's values of them" in notes and "all 4 tokens equal those of transformers" in notes
    assert "linear (int4 weights" in notes


def test_experts_with_scattered_groups_are_one_graph(saved, tmp_path, graphs):
    peer, ids = quantize(saved("qwen3_moe")[0], tmp_path, "gptq"), padded_batch(6)[0]
    model = models.load(tmp_path)
    cache = model.new_cache()
    model(ids[:, :5], cache=cache)
    planned = open_step(cache, ids[:, 5:])
    with torch.no_grad():
        logits = torch.compile(model, backend=graphs, fullgraph=True)(ids[:, 5:], cache=planned)
    assert_same_logits(logits, peer(ids).logits[:, 5:])
    assert "ropewalk.mix_cpu" in graphs.seen[0].code
