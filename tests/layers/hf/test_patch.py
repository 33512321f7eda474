"""A patched transformers model against its unpatched twin."""

import copy
import itertools
import pickle
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from layers.hf import patch, unpatch
from tests.layers.hf.census import CACHE
from tests.support import checkpoints
from tests.support.checkpoints import (
    DECODERS,
    PATCH_ONLY,
    REAL_MODEL,
    VOCAB,
    assert_same_logits,
    padded_batch,
    small_config,
)

every_family = pytest.mark.parametrize("family", [*DECODERS, *PATCH_ONLY])


pytestmark = pytest.mark.filterwarnings("error:a patched model is using")


def small_model(family, **changes):
    model = checkpoints.small_model(family, **changes)
    for module in model.modules():
        if type(module).__name__ == "DeepseekV2Moe":  # transformers 5.5 reads this, and never sets it
            module.num_experts = model.config.n_routed_experts
    return model


def twins(family, **changes):
    original = small_model(family, **changes)
    return original, patch(copy.deepcopy(original))


@every_family
@torch.no_grad()
def test_forward_padded_and_packed(family):
    original, patched = twins(family)
    ids, mask, _ = padded_batch(21, 13)
    for side in (mask, mask.flip(1)):
        assert_same_logits(
            *(model(ids, attention_mask=side).logits[side.bool()] for model in (patched, original))
        )
    unusual = {"attention_mask": mask, "position_ids": mask.cumsum(1) - 4, "token_type_ids": ids * 0}
    assert_same_logits(*(model(ids, **unusual).logits[mask.bool()] for model in (patched, original)))
    positions = torch.tensor([[*range(9), *range(12)], [*range(2), *range(8), *range(11)]])
    assert_same_logits(
        *(model(ids, position_ids=positions, use_cache=False).logits for model in (patched, original))
    )


@every_family
@pytest.mark.parametrize(
    "mode",
    [{}, {"do_sample": True, "top_k": 9}, {"num_beams": 3}, {"cache_implementation": "static"}],
    ids=["greedy", "sampling", "beams", "static"],
)
def test_generate(family, mode):
    ids, mask, _ = padded_batch(9, 3)
    results = []
    for model in twins(family):
        torch.manual_seed(1)
        results.append(
            model.generate(ids, attention_mask=mask, max_new_tokens=7 if family == "phi3" else 12, **mode)
        )
    assert torch.equal(*results)


def test_generate_across_the_longrope_switch():
    ids = padded_batch(12)[0]
    assert torch.equal(*(model.generate(ids, max_new_tokens=9) for model in twins("phi3")))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "gemma3", "gpt_oss", "deepseek_v3"])
def test_speculative_generation(family):
    original, patched = twins(family)
    ids = padded_batch(5)[0].repeat(1, 3)
    for model in (original, patched):
        model.generation_config.eos_token_id = VOCAB  # prompt lookup needs one in older releases
    expected = original.generate(ids, max_new_tokens=20)
    assert torch.equal(patched.generate(ids, max_new_tokens=20, prompt_lookup_num_tokens=3), expected)
    for assistant in (patch(small_model("mistral")), patch(copy.deepcopy(original))):
        assert torch.equal(patched.generate(ids, max_new_tokens=20, assistant_model=assistant), expected)


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "deepseek_v2"])
@pytest.mark.parametrize("configured", [True, False])
@torch.no_grad()
def test_a_cache_of_the_caller_passes_between_models(family, configured):
    original, patched = twins(family)
    ids = padded_batch(110, 110)[0]
    cache, logits = DynamicCache(config=original.config if configured else None), []
    for i, chunk in enumerate(ids.split([3, 9] + [1] * 90 + [8], dim=1)):
        logits.append((original if i in (0, 80) else patched)(chunk, **{CACHE: cache}).logits)
        if i == 85:
            stale, cache = cache, copy.deepcopy(cache)
            patched(ids[:, :2], **{CACHE: stale})
    assert_same_logits(torch.cat(logits, dim=1), original(ids).logits)


@torch.no_grad()
def test_decode_appends_in_place(monkeypatch):
    model, keys, update = patch(small_model("qwen2")), [], DynamicCache.update
    monkeypatch.setattr(DynamicCache, "update", lambda *a, **k: keys.append(update(*a, **k)) or keys[-1])
    model.generate(padded_batch(30)[0], max_new_tokens=9, min_new_tokens=9)
    layers = len(model.model.layers)
    assert len(keys) == 9 * layers
    assert len({key.untyped_storage().data_ptr() for key, _ in keys[layers:]}) == layers


@every_family
@pytest.mark.parametrize("checkpointing", [True, False])
def test_training_step(family, checkpointing):
    ids, mask, _ = padded_batch(14, 8)
    mask, gradients = mask.flip(1), []
    for model in twins(family):
        if checkpointing:
            model.gradient_checkpointing_enable()
        model.train()(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in model.named_parameters()})
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_dynamic_ntk_equals_a_freshly_loaded_model():
    rule = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}
    fresh, patched = twins("llama", max_position_embeddings=8, rope_parameters=rule)
    for length in (40, 20, 5):
        ids = padded_batch(length)[0]
        assert_same_logits(patched(ids).logits, copy.deepcopy(fresh)(ids).logits)


@torch.no_grad()
def test_no_dense_mask_is_built():
    model, (ids, mask, _) = patch(small_model("mistral")), padded_batch(3000, 2000)
    with torch.profiler.profile(profile_memory=True) as profile:
        model(ids, attention_mask=mask, logits_to_keep=1)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 3000 * 3000 / 2


def test_pipeline_on_real_weights():
    generator = transformers.pipeline("text-generation", REAL_MODEL, dtype=torch.float32, device="cpu")
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = generator("A rope is made of", **options)
    patch(generator.model)
    assert generator("A rope is made of", **options) == expected


@every_family
@torch.no_grad()
def test_only_this_instance_changes_and_unpatch_restores_it(family, tmp_path):
    model, sibling = small_model(family), small_model(family)
    config = model.config = model.model.config
    sibling.config = sibling.model.config = config
    ids, names = padded_batch(9)[0], dict(vars(sys.modules[type(model).__module__]))

    def state():
        logits = model(ids).logits.tolist()
        members = [
            (
                module,
                sorted(vars(module)),
                id(getattr(module, "config", None)),
                len(module._forward_pre_hooks),
            )
            for module in model.modules()
        ]
        return members, model.config._attn_implementation, logits

    before, implementation = state(), config._attn_implementation
    model.save_pretrained(tmp_path / "before")
    assert patch(patch(model)) is model
    assert sibling.config._attn_implementation == implementation != model.config._attn_implementation
    assert vars(sys.modules[type(model).__module__]) == names
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes()
    assert_same_logits(copy.deepcopy(model)(ids).logits, model(ids).logits)
    assert unpatch(unpatch(model)) is model
    assert state() == before


def test_a_resized_vocabulary_survives_unpatch():
    model = patch(small_model("llama"))
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert (unpatch(model).config.vocab_size, model.config._attn_implementation) == (VOCAB + 3, "eager")


def test_other_heads_and_bare_decoders():
    ids = padded_batch(9)[0]
    for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        model = kind.from_config(small_config("mistral")).eval()
        expected = model(ids)[0]
        assert_same_logits(patch(model)(ids)[0], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(1, 1), "got Linear"),
        (
            lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", n_layer=1, vocab_size=9)),
            "'bloom'.* AttentionInterface",
        ),
        (lambda: small_model("llama", output_attentions=True), "output_attentions"),
    ],
)
def test_other_models_are_refused_untouched(make, message):
    model = make()
    before = list(model.modules()), id(getattr(model, "config", None))
    with pytest.raises(ValueError, match=message):
        patch(model)
    assert (list(model.modules()), id(getattr(model, "config", None))) == before


@torch.no_grad()
def test_parts_of_a_model_are_patched_and_unpatched_in_any_order():
    model, ids = small_model("mistral"), padded_batch(9)[0]
    expected, config, modules = model(ids).logits, model.config, list(model.modules())
    for order in itertools.product([model, model.model], repeat=3):
        for step, part in zip((patch, patch, unpatch), order, strict=True):
            step(part)
            assert_same_logits(model(ids).logits, expected)
            assert (model.model.config._attn_implementation == "eager") == (step is unpatch)
        unpatch(model)
        assert (list(model.modules()), model.config._attn_implementation) == (modules, "eager")
        assert model.config is model.model.config is config


@torch.no_grad()
def test_a_patched_model_pickles_and_its_config_makes_another():
    model, ids = patch(small_model("mistral"), linear=True), padded_batch(9)[0]
    other = type(model)(model.config).eval()
    other.load_state_dict(model.state_dict())
    for twin in (other, pickle.loads(pickle.dumps(model))):
        assert_same_logits(twin(ids).logits, model(ids).logits)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_layers_get_the_kernel_and_stay_the_same_objects(dtype, monkeypatch):
    model, ids = small_model("qwen2").to(dtype), padded_batch(9)[0]
    exact, hooked = copy.deepcopy(model).double(), []
    model.lm_head.register_forward_hook(lambda *args: hooked.append(args[2]))
    parts, weights = dict(model.named_modules()), model.state_dict(keep_vars=True)
    patch(model, linear=True)
    assert all(model.get_submodule(name) is part for name, part in parts.items())
    assert [(x, id(y)) for x, y in model.state_dict(keep_vars=True).items()] == [
        (x, id(y)) for x, y in weights.items()
    ]
    expected = exact(ids, labels=ids)
    with torch.no_grad(), monkeypatch.context() as context:
        context.delattr(torch.nn.functional, "linear")  # so that only our kernel can do the work
        logits = model(ids).logits
    tolerance = 1e-4 if dtype == torch.float32 else 0.15
    torch.testing.assert_close(logits.double(), expected.logits, rtol=0, atol=tolerance)
    assert hooked == [logits]
    if dtype == torch.float32:
        expected.loss.backward()
        model(ids, labels=ids).loss.backward()
        assert_same_logits(*([x.grad.float() for x in m.parameters()] for m in (model, exact)))
        with pytest.raises(RuntimeError, match="dtype"), torch.no_grad():
            model.lm_head(torch.ones(48, dtype=torch.bfloat16))
    unpatch(model)
    assert {type(x) for x in model.modules() if isinstance(x, torch.nn.Linear)} == {torch.nn.Linear}


def test_linear_must_be_a_boolean():
    with pytest.raises(ValueError, match=r"linear must be .* 'yes'"):
        patch(small_model("llama"), linear="yes")
