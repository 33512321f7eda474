"""What other libraries do to a model works on the patched one, with the result of its unpatched twin."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer
from transformers.generation import continuous_batching

from layers.hf import RotaryEmbedding, patch, unpatch
from layers.hf.rotary import RotaryAdapter
from tests.layers.hf.census import CACHE, attention_calls
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model

pytestmark = pytest.mark.filterwarnings("error:a patched model is using")

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
ROTARY_EDITS = {
    "assigned": lambda rotary: setattr(rotary, "inv_freq", rotary.inv_freq / 4),
    "registered": lambda rotary: rotary.register_buffer("inv_freq", rotary.inv_freq / 4, persistent=False),
    "in place": lambda rotary: rotary.inv_freq[1:].mul_(3),
    "through data": lambda rotary: rotary.inv_freq.data.mul_(3),
    "new data": lambda rotary: setattr(rotary.inv_freq, "data", rotary.inv_freq / 4),
    "amplitude": lambda rotary: setattr(rotary, "attention_scaling", 1.3),
    "hook": lambda rotary: rotary.register_forward_hook(lambda module, args, rows: (rows[0], -rows[1])),
}


def twins(family, **changes):
    original = small_model(family, **changes)
    return original, patch(copy.deepcopy(original))


def wrap_as_accelerate(module):
    """Like an offloading hook, this leaves the weight on `meta` between calls."""
    stored, module._old_forward = dict(module.named_parameters()), module.forward

    def forward(module, *args, **kwargs):
        module._parameters.update(stored)
        output = module._old_forward(*args, **kwargs)
        module._parameters.update({name: nn.Parameter(x.to("meta")) for name, x in stored.items()})
        return output

    module.forward = functools.partial(forward, module)


def wrap_in_a_closure(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*args, **kwargs)


@pytest.mark.parametrize("edit", ROTARY_EDITS)
@pytest.mark.parametrize("rule", [{}, {"rope_parameters": DYNAMIC}], ids=["default", "dynamic"])
@torch.no_grad()
def test_an_edit_of_the_rotary_module_takes_effect_and_survives_unpatch(edit, rule):
    original, ids = small_model("llama", **copy.deepcopy(rule)), padded_batch(12)[0]
    model = copy.deepcopy(original)
    held = model.model.rotary_emb  # taken before the patch, as another library would
    before = patch(model)(ids).logits
    assert model.model.rotary_emb is held
    assert isinstance(held, RotaryAdapter)
    for rotary in (held, original.model.rotary_emb):
        ROTARY_EDITS[edit](rotary)
    expected = original(ids).logits
    assert not torch.allclose(before, expected, atol=1e-3)
    assert_same_logits(model(ids).logits, expected)
    assert torch.equal(unpatch(model)(ids).logits, expected)


@torch.no_grad()
def test_an_edit_of_the_config_that_the_rotary_module_reads():
    models, ids = (
        twins("llama", max_position_embeddings=8, rope_parameters=dict(DYNAMIC)),
        padded_batch(20)[0],
    )
    for model in models:
        model.config.rope_parameters["factor"] = 9.0
    assert_same_logits(*(model(ids).logits for model in models))


@pytest.mark.parametrize("edit", ["assigned", "through data", "amplitude"])
def test_an_edit_takes_effect_in_a_graph(edit, graphs):
    original, patched = (model.model.rotary_emb for model in twins("llama"))
    compiled, call = (
        torch.compile(patched, backend=graphs, fullgraph=True),
        (torch.ones(1), torch.arange(9)[None]),
    )
    assert_same_logits(compiled(*call), original(*call))
    for rotary in (original, patched):
        ROTARY_EDITS[edit](rotary)
    assert_same_logits(compiled(*call), original(*call))


def test_a_graph_refuses_an_edit_that_it_cannot_follow(graphs):
    model = patch(small_model("llama", rope_parameters=dict(DYNAMIC)))
    rotary, call = model.model.rotary_emb, (torch.ones(1), torch.arange(9)[None])
    compiled = torch.compile(rotary, backend=graphs, fullgraph=True)
    assert_same_logits(compiled(*call), rotary(*call))
    rotary.inv_freq.mul_(2)
    with pytest.raises(RuntimeError, match="edited rotary frequencies"):
        compiled(*call)


def test_frequencies_can_be_learned():
    ids, gradients = padded_batch(9)[0], []
    for model in twins("llama"):
        rotary = model.model.rotary_emb
        rotary.inv_freq = nn.Parameter(rotary.inv_freq)
        model(ids, labels=ids).loss.backward()
        gradients.append(rotary.inv_freq.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma3", "phi3"])
def test_the_rotary_module_reads_as_before(family):
    original, patched = twins(family)
    own = original.model.rotary_emb
    for rotary in (patched.model.rotary_emb, RotaryEmbedding(original.config)):
        for each in (rotary, copy.deepcopy(rotary), pickle.loads(pickle.dumps(rotary))):
            assert isinstance(each, type(own))
            assert isinstance(each, RotaryAdapter)
            torch.testing.assert_close(dict(each.named_buffers()), dict(own.named_buffers()), rtol=0, atol=0)
    assert repr(patched) == repr(original)


@torch.no_grad()
def test_positions_that_only_transformers_takes_leave_no_state():
    fresh, patched = twins("llama", max_position_embeddings=8, rope_parameters=dict(DYNAMIC))
    ids = padded_batch(40)[0]
    patched(ids, position_ids=torch.arange(-1, 39)[None])
    assert_same_logits(patched(ids[:, :20]).logits, fresh(ids[:, :20]).logits)


@pytest.mark.parametrize(
    ("wrap", "first"), [(wrap_as_accelerate, True), (wrap_as_accelerate, False), (wrap_in_a_closure, False)]
)
@torch.no_grad()
def test_linear_layers_under_a_wrapper(wrap, first, monkeypatch):
    original, ids = small_model("qwen2", tie_word_embeddings=False), padded_batch(9)[0]
    model, expected = copy.deepcopy(original), original(ids).logits
    if not first:
        patch(model, linear=True)
    for module in model.modules():
        if isinstance(module, nn.Linear) or module is model.model.rotary_emb:
            wrap(module)
    patch(model, linear=True)
    with monkeypatch.context() as context:
        context.delattr(nn.functional, "linear")  # so that only our code can do the work
        assert_same_logits(model(ids).logits, expected)
    unpatch(model)
    assert torch.equal(model(ids).logits, expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(ids).logits, original(ids).logits)


def batch_of(model, **options):
    results = model.generate_batch(
        [[5, 9, 2, 7, 11, 3], [8, 4], [6, 6, 1]],
        GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16),
        progress_bar=False,
        **options,
    )
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_generate_batch(implementation, monkeypatch):
    for file in (continuous_batching.cache, continuous_batching.continuous_api):  # the real one needs psutil
        memory = torch.device("cpu"), 2**32, 0, 0
        monkeypatch.setattr(file, "get_device_and_memory_breakdown", lambda x=memory: x, raising=False)
    original = small_model("llama")
    original.set_attn_implementation(implementation)
    model = copy.deepcopy(patch(copy.deepcopy(original)))
    calls_made = [{}, {"persistent_manager": True}, {}]  # the last one takes the manager that was kept
    answers = [batch_of(original, **options) for options in calls_made]
    assert [len(tokens) for tokens in answers[0]] == [6, 6, 6]
    for options, expected in zip(calls_made, answers, strict=True):
        assert batch_of(model, **options) == expected
        with attention_calls() as calls:
            model(padded_batch(4)[0])
        assert calls
    assert unpatch(model).config._attn_implementation == implementation


def test_a_manager_has_the_models_own_attention_until_it_stops():
    model = patch(small_model("llama"))
    with pytest.raises(TypeError, match="unknown"):
        model.init_continuous_batching(unknown=1)
    assert model.config._attn_implementation == "ropewalk"
    manager = model.init_continuous_batching(GenerationConfig(eos_token_id=-1))
    assert model.config._attn_implementation == "paged|eager"
    manager.stop()
    assert model.config._attn_implementation == "ropewalk"


def test_a_patched_model_is_freed_without_the_garbage_collector():
    model = patch(small_model("llama"), linear=True)
    weight = weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_an_implementation_that_was_chosen_meanwhile_survives_unpatch():
    model = patch(small_model("llama"))
    model.set_attn_implementation("sdpa")
    assert unpatch(model).config._attn_implementation == "sdpa"


def test_an_edited_original_config_comes_back():
    model = small_model("llama")
    config = model.config
    patch(model)
    config.use_cache = False
    assert unpatch(model).config is config


CACHE_EDITS = {
    "in place": lambda layer: layer.keys[:, :, -2].zero_(),
    "new data": lambda layer: setattr(layer.values, "data", layer.values * 2),
    "assigned": lambda layer: setattr(layer, "keys", -layer.keys),
}


@pytest.mark.parametrize("edit", CACHE_EDITS)
@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_an_edit_of_the_cache_takes_effect_and_spares_earlier_tensors(family, edit):
    ids, results = padded_batch(14, 14)[0], []
    for model in twins(family):
        cache, seen = DynamicCache(config=model.config), []
        layer = cache.layers[0]  # taken before the first step
        for step, chunk in enumerate(ids.split([6] + [1] * 8, dim=1)):
            seen.append(model(chunk, **{CACHE: cache}).logits)
            if step == 2:
                seen += [layer.keys, layer.values]
            if step == 5:
                CACHE_EDITS[edit](layer)
        results.append(seen)
    assert_same_logits(*results)


@torch.no_grad()
def test_the_cache_can_be_viewed_and_saved():
    ids, results = padded_batch(9, 9)[0], []
    for model in twins("llama"):
        cache = DynamicCache(config=model.config)
        for chunk in ids.split([6, 1, 1, 1], dim=1):
            model(chunk, **{CACHE: cache})
        layer, copied = cache.layers[0], pickle.loads(pickle.dumps(cache)).layers[1]
        assert type(copied) is DynamicLayer
        saved = safetensors.torch.load(safetensors.torch.save({"values": layer.values}))
        results.append([layer.keys.view(-1), saved["values"], copied.keys, copied.values])
    assert_same_logits(*results)


@pytest.mark.parametrize(
    "edit",
    [
        lambda mask: mask + torch.arange(9.0),
        lambda mask: (mask.__setitem__((..., slice(1, None), 0), -1e9), mask)[1],
        lambda mask: (mask[..., 1:, 0].fill_(-1e9), mask)[1],
    ],
    ids=["sum", "item", "view"],
)
@torch.inference_mode()
def test_a_hook_that_edits_the_mask(edit):
    def hook(module, args, kwargs):
        return args, kwargs | {"attention_mask": edit(kwargs["attention_mask"])}

    (original, patched), ids = twins("llama"), padded_batch(9)[0]
    for model in (original, patched):
        model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    with pytest.warns(UserWarning, match="ready 4-D mask"):
        assert_same_logits(patched(ids).logits, original(ids).logits)


@torch.no_grad()
def test_a_hook_sees_the_weights_of_eager_attention():
    (original, patched), ids, seen = twins("llama"), padded_batch(9)[0], []
    patched(ids, output_hidden_states=True)  # transformers' own hooks stay on from here, and change nothing
    for model in (original, patched):
        model.model.layers[0].self_attn.register_forward_hook(lambda module, args, out: seen.append(out[1]))
    original(ids)
    with pytest.warns(UserWarning, match="forward hook"), attention_calls() as calls:
        patched(ids)
    assert len(calls) == len(patched.model.layers) - 1
    assert_same_logits(*seen)
