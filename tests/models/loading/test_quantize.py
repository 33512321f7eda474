"""`load(quantize=...)`: small models that compute exactly what their rounded weights say."""

import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoTokenizer

import models
from layers.cache.protocol import open_step
from tests.support.checkpoints import DECODERS, REAL_MODEL, STATEFUL, assert_same_logits, mended, padded_batch
from tests.support.decoding import in_chunks
from tests.support.folders import UP, WEIGHTS, edit_tensors
from tests.support.quantized import codes_of


def with_its_weights(model, folder):
    plain = models.load(folder)
    plain.load_state_dict(model.state_dict(), assign=True)
    assert not codes_of(plain)
    return plain


@pytest.mark.parametrize("family", [*DECODERS, *STATEFUL])
@pytest.mark.usefixtures("unrounded_inputs")
def test_every_family_equals_its_expanded_self_and_is_replayed(saved, family):
    folder, ids = saved(family)[1], padded_batch(26)[0]
    model = models.load(folder, quantize="int4")
    cache = model.new_cache()
    assert_same_logits(
        in_chunks(model, ids, [18, 3] + [1] * 5, cache=cache), with_its_weights(model, folder)(ids)
    )
    assert cache.replayer.replays > 0  # which only a step of native operators is
    codes = codes_of(model)
    assert codes["model.embed_tokens.weight"] == "int8"
    linears = [
        name for name in model.state_dict() if re.search(r"\.(q|o|up|kv_b|o_a|out)_proj\.weight", name)
    ]
    assert {codes.get(name) for name in linears} == {"int4"}


@pytest.mark.parametrize("code", ["int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
@pytest.mark.usefixtures("unrounded_inputs")
def test_a_saved_state_dict_gives_transformers_the_same_logits(saved, tmp_path, family, code):
    (peer, folder), ids = saved(family), padded_batch(12)[0]
    model = models.load(folder, quantize=code)
    shutil.copy(folder / "config.json", tmp_path)
    save_file(model.state_dict(), tmp_path / WEIGHTS)
    assert_same_logits(model(ids), models.load(tmp_path)(ids))
    assert_same_logits(model(ids), mended(type(peer).from_pretrained(tmp_path), peer.config)(ids).logits)


def test_the_reference_rounds_no_input_and_the_kernels_less_than_the_weights_are(saved):
    folder, ids = saved("llama")[1], padded_batch(26)[0]
    model = models.load(folder, quantize="int4")
    expected = with_its_weights(model, folder)(ids)
    assert_same_logits(models.load(folder, quantize="int4", backend="reference")(ids), expected)
    assert (model(ids) - expected).norm() < (models.load(folder)(ids) - expected).norm() / 5


@pytest.mark.usefixtures("unrounded_inputs")
def test_every_backend(saved, backend, device):
    folder, ids = saved("deepseek_v3")[1], padded_batch(9)[0]
    model = models.load(folder, quantize="int4", backend=backend, device=device)
    expected = with_its_weights(model, folder).to(device)(ids)
    assert_same_logits(in_chunks(model, ids, [7, 1, 1], cache=model.new_cache()), expected)


@pytest.mark.usefixtures("unrounded_inputs")
def test_a_decode_step_is_one_graph_of_native_products(saved, graphs):
    model, ids = models.load(saved("deepseek_v3")[1], quantize="int4"), padded_batch(6)[0]
    cache = model.new_cache()
    model(ids[:, :5], cache=cache)
    planned = open_step(cache, ids[:, 5:])
    with torch.no_grad():
        logits = torch.compile(model, backend=graphs, fullgraph=True)(ids[:, 5:], cache=planned)
    assert_same_logits(logits, model(ids)[:, 5:])
    assert all(f"ropewalk.{name}_cpu" in graphs.seen[0].code for name in ("project", "mix", "multiply_heads"))


@pytest.mark.usefixtures("unrounded_inputs")
def test_hooks_and_changes_between_replayed_steps(saved):
    folder, ids = saved("deepseek_v3")[1], padded_batch(20)[0]
    model = models.load(folder, quantize="int8")
    results = []
    for each in (model, with_its_weights(model, folder)):
        cache, attention = each.new_cache(), each.model.layers[1].self_attn
        steps = [in_chunks(each, ids[:, :6], [1] * 6, cache=cache)]
        attention.o_proj.weight.copy_(2 * attention.o_proj.weight)
        steps.append(in_chunks(each, ids[:, 6:12], [1] * 6, cache=cache))
        for linear in (attention.kv_b_proj, each.model.layers[1].mlp.experts["2"].up_proj):
            linear.register_forward_hook(lambda linear, x, y: y + F.linear(x[0], linear.weight))
        results.append(torch.cat([*steps, in_chunks(each, ids[:, 12:], [1] * 8, cache=cache)], dim=1))
    assert_same_logits(*results)


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_a_channel_that_the_values_play_down_is_rounded_with_more_care(saved, tmp_path, family):
    folder = shutil.copytree(saved(family)[1], tmp_path / "copy")
    plain, before = models.load(saved(family)[1]), models.load(folder, quantize="int4")
    name = "model.layers.1.self_attn.v_proj.weight"
    edit_tensors(folder, {name: plain.get_parameter(name).index_fill(1, torch.tensor(5), 0)})
    after, changed = models.load(folder, quantize="int4"), {}
    for key, weight in plain.named_parameters():
        old, new = (x.get_parameter(key) - weight for x in (before, after))
        if key != name and not torch.equal(old, new):
            changed[key] = torch.stack([old[:, 5], new[:, 5]])
    readers = r"layers\.1\..*\.(q|k|gate|up)_proj\.weight"
    assert list(changed) == [key for key in plain.state_dict() if re.search(readers, key)]
    old, new = torch.cat(list(changed.values()), dim=1).square().sum(dim=1)
    assert new < 0.6 * old


@pytest.mark.parametrize(("code", "finer"), [("int4", "int8"), ("int8", None)])
def test_the_down_projection_with_an_outlier_gets_more_bits_and_is_saved_so(tmp_path, code, finer):
    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    plain = models.from_config({"model_type": "llama", "num_hidden_layers": 8, **sizes}).requires_grad_(False)
    plain.model.layers[5].mlp.down_proj.weight[3, 7] = 1
    plain.save_pretrained(tmp_path / "plain")
    model, ids = models.load(tmp_path / "plain", quantize=code), torch.arange(9)[None]
    model.save_pretrained(tmp_path / "small")
    for each in (model, models.load(tmp_path / "small")):
        codes = [getattr(layer.mlp.down_proj.weight, "code", None) for layer in each.model.layers]
        assert codes == [code] * 5 + [finer] + [code] * 2
        assert_same_logits(each(ids), model(ids))


def test_what_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved("llama")[1], tmp_path / "copy")
    with pytest.raises(ValueError, match=r"quantize must be.*'int3'"):
        models.load(folder, quantize="int3")
    with pytest.raises(ValueError, match="quantize='int4' needs weights"):
        models.load(folder, quantize="int4", device="meta")
    edit_tensors(folder, {UP: torch.full_like(models.load(folder).get_parameter(UP), torch.nan)})
    with pytest.raises(ValueError, match=f"{UP} holds values that are not finite"):
        models.load(folder, quantize="int8")


@pytest.mark.parametrize(("code", "share", "divergence"), [("int8", 0.53, 0.01), ("int4", 0.36, 0.3)])
def test_real_weights_stay_close(code, share, divergence):
    plain, model = models.load(REAL_MODEL), models.load(REAL_MODEL, quantize=code)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(x.nbytes for x in model.parameters()) < share * sum(x.nbytes for x in plain.parameters())
    text = "The capital of France is Paris, and that of Germany is Berlin. Rope is made by twisting fibres."
    ids = torch.tensor([AutoTokenizer.from_pretrained(REAL_MODEL).encode(text)])
    ours, truth = (each(ids)[0].log_softmax(dim=-1) for each in (model, plain))
    assert F.kl_div(ours, truth, log_target=True, reduction="batchmean") < divergence
