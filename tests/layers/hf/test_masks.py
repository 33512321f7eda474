"""Masks beyond a causal window: chunks, images, two-sided windows, packing, and those that we hand back."""

import copy
import itertools
import warnings

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import CONFIG_MAPPING, DataCollatorWithFlattening, DynamicCache, StaticCache, masking_utils

from layers.hf import patch, unpatch
from layers.hf.rotary import RotaryAdapter
from tests.layers.hf.census import CACHE, WINDOW, attention_calls, scores, tiny_config, tiny_model
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model

pytestmark = pytest.mark.filterwarnings("error:a patched model is using")
HAS_BLOCKS = hasattr(masking_utils, "blockwise_overlay")
IMAGE = 96


def twins(family, implementation="eager", **changes):
    model = tiny_model(tiny_config(CONFIG_MAPPING[family], **changes))
    model.set_attn_implementation(implementation)
    return model, patch(copy.deepcopy(model))


def one_warning(match, call):
    """The result of `call`, which must warn the first time and only then."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        call()
        result = call()
    (message,) = [str(x.message) for x in warned if "patched model" in str(x.message)]
    assert match in message
    return result


@pytest.fixture(scope="module")
def llama4():
    return twins("llama4_text", attn_temperature_tuning=False)


@settings(max_examples=10)
@given(padding=st.integers(0, 7), steps=st.lists(st.integers(1, 8), min_size=2, max_size=3))
@torch.no_grad()
def test_chunks_with_padding_and_a_cache(llama4, padding, steps):
    original, patched = llama4
    ids, mask, _ = padded_batch(padding + sum(steps), sum(steps))
    cache, logits, ends = DynamicCache(config=patched.config), [], list(itertools.accumulate(steps))
    for start, end in itertools.pairwise([0, *(padding + end for end in ends)]):
        logits.append(patched(ids[:, start:end], attention_mask=mask[:, :end], **{CACHE: cache}).logits)
    expected = original(ids, attention_mask=mask).logits
    assert_same_logits(torch.cat(logits, dim=1)[mask.bool()], expected[mask.bool()])


def vision_model(family):
    """A tiny model, and a padded batch with an image of four tokens in each row."""
    kind = CONFIG_MAPPING[family]
    ids, mask, _ = padded_batch(14, 11)
    ids = ids.clamp(max=90)
    ids[0, 2:6] = ids[1, 7:11] = IMAGE
    text, outer, types = {}, {"image_token_id": IMAGE}, (ids == IMAGE).long()
    vision = {"hidden_size": 32, "intermediate_size": 24, "patch_size": 2}
    if family.startswith("qwen"):
        ids[0, 1] = ids[1, 6] = outer["vision_start_token_id"] = 95
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
        vision |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
        rule = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
        text = {"rope_parameters": rule | ({"partial_rotary_factor": 1.0} if family == "qwen3_5" else {})}
        grid = torch.tensor([[1, 4, 4]] * 2)
        inputs = {"pixel_values": torch.randn(32, 24), "image_grid_thw": grid, "mm_token_type_ids": types}
    else:
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    if family == "gemma3":
        vision, outer = vision | {"image_size": 8}, {"image_token_index": IMAGE, "mm_tokens_per_image": 4}
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8), "token_type_ids": types}
    elif family == "gemma4":
        vision |= {"num_key_value_heads": 2, "head_dim": 16, "pooling_kernel_size": 2}
        text = {"use_bidirectional_attention": "vision"}
        places = torch.cartesian_prod(torch.arange(4), torch.arange(4)).expand(2, -1, -1)
        inputs = {
            "pixel_values": torch.rand(2, 16, 12),
            "image_position_ids": places,
            "mm_token_type_ids": types,
        }
    elif family == "mistral3":
        vision |= {"model_type": "pixtral", "image_size": 8, "head_dim": 16}
        outer = {"image_token_index": IMAGE}
        inputs = {"pixel_values": torch.randn(2, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]] * 2)}
    text = tiny_config(type(kind().text_config), **text)
    config = kind(text_config=text.to_dict(), vision_config=vision, **outer)
    return tiny_model(config, transformers.AutoModelForImageTextToText), (ids, mask), inputs


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
def test_images(family):
    model, batch, inputs = vision_model(family)
    expected, config = scores(model, *batch, **inputs)[0], model.config
    with attention_calls() as calls, warnings.catch_warnings():
        if family.startswith("gemma") and not HAS_BLOCKS:  # there, an image's mask is a custom function
            warnings.simplefilter("ignore")
        assert_same_logits(scores(patch(model), *batch, **inputs)[0], expected)
    assert calls
    assert isinstance(model.model.language_model.rotary_emb, RotaryAdapter) or not HAS_BLOCKS
    assert model.config.text_config is model.model.language_model.config
    assert unpatch(model).config is config
    assert config.text_config._attn_implementation == "eager"


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_wrapper_works_with_only_its_language_model_patched(implementation):
    model, batch, inputs = vision_model("gemma3")
    model.set_attn_implementation(implementation)
    short = padded_batch(3)[0].clamp(max=90)
    expected, unmasked = scores(model, *batch, **inputs)[0], model(short).logits
    patch(model.model.language_model)
    assert_same_logits(one_warning("4-D mask", lambda: scores(model, *batch, **inputs)[0]), expected)
    assert_same_logits(model(short).logits, unmasked)  # SDPA is given no mask here
    assert_same_logits(patch(model)(short).logits, unmasked)


@pytest.mark.skipif(not HAS_BLOCKS, reason="this transformers has no block masks")
def test_an_image_longer_than_the_window_is_handed_back():
    model, batch, inputs = vision_model("gemma3")
    model.config.text_config.sliding_window = 3
    expected = scores(model, *batch, **inputs)[0]
    patch(model)
    assert_same_logits(one_warning("image of 4 tokens", lambda: scores(model, *batch, **inputs)[0]), expected)


def test_an_encoder_with_a_two_sided_window():
    config = tiny_config(CONFIG_MAPPING["modernbert"], local_attention=6, cls_token_id=1, sep_token_id=2)
    original = tiny_model(config, transformers.AutoModelForMaskedLM)
    ids, mask, _ = padded_batch(15, 9)
    with attention_calls() as calls:
        results = []
        for model in (patch(copy.deepcopy(original)), original):
            logits = [model(ids).logits, model(ids, attention_mask=mask.flip(1)).logits[mask.flip(1).bool()]]
            logits[1].square().mean().backward()
            results.append([*logits, *(x.grad for x in model.parameters())])
    assert_same_logits(*results)
    assert {(call.window, call.causal) for call in calls} == {(None, False), (4, False)}


@torch.no_grad()
def test_a_decoder_made_bidirectional_and_an_encoder_decoder():
    ids, mask, _ = padded_batch(12, 8)
    original, patched = twins("mistral")
    assert_same_logits(*(x(ids, attention_mask=mask, is_causal=False).logits[0] for x in (patched, original)))
    sizes = {f"{side}coder_{x}": 2 for side in ("en", "de") for x in ("layers", "attention_heads", "ffn_dim")}
    bart = tiny_model(tiny_config(CONFIG_MAPPING["bart"], **sizes), transformers.AutoModelForSeq2SeqLM)
    inputs = {"attention_mask": mask, "decoder_input_ids": ids[:, -6:]}
    expected = bart(ids, **inputs).logits, bart.generate(ids, attention_mask=mask, max_new_tokens=4)
    assert_same_logits(patch(bart)(ids, **inputs).logits, expected[0])
    assert torch.equal(bart.generate(ids, attention_mask=mask, max_new_tokens=4), expected[1])


@pytest.mark.parametrize(
    ("family", "implementation"), [("llama", "eager"), ("llama", "sdpa"), ("gpt_oss", "eager")]
)
@torch.no_grad()
def test_what_we_cannot_express_goes_to_transformers(family, implementation):
    original, patched = twins(family, implementation)
    ids, embeddings = padded_batch(7, 7)[0], torch.ones(2, 7, 64)
    ready = {"attention_mask": torch.randn(2, 1, 7, 7)}
    assert_same_logits(
        one_warning("4-D mask", lambda: patched(ids, **ready).logits), original(ids, **ready).logits
    )

    def with_overlay(model, **overlay):
        mask = masking_utils.create_causal_mask(model.config, embeddings, None, **{CACHE: None}, **overlay)
        masks = dict.fromkeys(model.config.layer_types, mask) if family == "gpt_oss" else mask
        return model(ids, attention_mask=masks).logits

    prefix = {"or_mask_function": lambda b, h, q, k: k < 3}
    result = one_warning("custom function", lambda: with_overlay(patched, **prefix))
    assert_same_logits(result, with_overlay(original, **prefix))
    numbers = torch.tensor([[0, 1, 0, 1, 1, 0, 2]] * 2)
    for rule in (
        lambda b, h, q, k: (q - k) % 2 == 0,
        lambda b, h, q, k: numbers[b, q] == numbers[b, k],  # like packing, but not in runs
        lambda b, h, q, k: k > q - 3,  # a window, which we do express
    ):
        assert_same_logits(*(with_overlay(x, and_mask_function=rule) for x in (patched, original)))

    original.set_attn_implementation("eager")
    weights = one_warning("output_attentions", lambda: patched(ids, output_attentions=True).attentions)
    assert_same_logits(weights, original(ids, output_attentions=True).attentions)


def test_a_model_that_computes_with_its_mask_gets_the_numbers():
    mask = padded_batch(7, 4)[1]
    dense, ours = (
        masking_utils.create_sliding_window_causal_mask(x.config, torch.ones(2, 7, 64), mask, **{CACHE: None})
        for x in twins("mistral")
    )
    assert ours.to("cpu", non_blocking=True) is ours
    for use in (
        lambda x: x[:, 0, :, :3], lambda x: x == 0, lambda x: x != 0, lambda x: x.squeeze(1),
        lambda x: x.to(torch.half), lambda x: torch.ones(7) + x, lambda x: torch.cat([x, x]),
        lambda x: torch.ones(x.shape, dtype=x.dtype),
    ):  # fmt: skip
        assert torch.equal(use(ours), use(dense))


def flattened(*lengths, **options):
    documents = [padded_batch(length)[0] for length in lengths]
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, **options)
    return documents, collator([{"input_ids": x[0].tolist()} for x in documents])


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_training_has_the_loss_and_gradients_of_the_documents(family, checkpointing):
    original = small_model(family).train()
    patched = patch(copy.deepcopy(original))
    if checkpointing:
        patched.gradient_checkpointing_enable()
    documents, batch = flattened(9, 2, 12, return_seq_idx=True)
    loss = sum(original(x, labels=x).loss * (x.shape[1] - 1) for x in documents) / 20
    results = []
    for model, value in ((patched, patched(**batch).loss), (original, loss)):
        value.backward()
        results.append([value, *(x.grad for x in model.parameters())])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@torch.no_grad()
def test_given_lengths_hold_whatever_the_mask_or_the_cache(family, implementation):
    changes = {"attn_temperature_tuning": False} if family == "llama4_text" else {}
    original, patched = twins(family, implementation, **changes)
    documents, batch = flattened(WINDOW + 2, 1, WINDOW + 3)
    expected = torch.cat([original(x).logits for x in documents], dim=1)
    ones, numbers = torch.ones(1, 16), torch.tensor([[0] * 7 + [1] + [2] * 8])
    for changes in (
        {"use_cache": True},
        {"use_cache": False},
        {"attention_mask": ones},
        {CACHE: StaticCache(patched.config, max_cache_len=20)},
        {"cu_seq_lens_q": None, "cu_seq_lens_k": None, "seq_idx": numbers},
    ):
        assert_same_logits(patched(**{**batch, **changes}).logits, expected)
    result = one_warning("output_attentions", lambda: patched(**batch, output_attentions=True))
    assert_same_logits(result.logits, expected)
    if family == "mistral":
        distance = torch.arange(16)[:, None] - torch.arange(16)
        ready = ((distance >= 0) & (distance < WINDOW))[None, None]
        assert_same_logits(
            one_warning("4-D", lambda: patched(**batch, attention_mask=ready).logits), expected
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seq_lens_q": torch.tensor([0, 3, 6])}, r"rise from 0 to the 7 tokens, got .*\[0, 3, 6\]"),
        ({"cu_seq_lens_q": torch.tensor([0, 5, 3, 7])}, "rise from 0"),
        ({"cu_seq_lens_q": [0, 3, 7]}, "tensor of integers"),
        ({"cu_seq_lens_k": torch.tensor([0, 4, 7])}, "cu_seq_lens_k must equal"),
        ({"seq_idx": torch.zeros(7, dtype=torch.long)}, r"seq_idx must have shape \[1, 7\]"),
    ],
)
def test_lengths_that_do_not_fit_are_an_error(changes, message):
    with pytest.raises(ValueError, match=message):
        patch(small_model("llama"))(**{**flattened(3, 4)[1], **changes})


@torch.no_grad()
def test_one_whole_graph_serves_every_padding_and_another_every_packing(graphs):
    original, patched = twins(
        "qwen2", "sdpa", num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"]
    )
    compiled = torch.compile(patch(patched, linear=True), fullgraph=True, backend=graphs)
    for lengths in ((12, 7), (12, 12), (3, 12)):
        ids, mask, _ = padded_batch(*lengths)
        assert_same_logits(*(x(ids, attention_mask=mask).logits for x in (compiled, original)))
    assert len(graphs.seen) == 1
    for lengths in ((7, 9), (2, 8, 6), (16,), (1, 1, 3, 11)):
        documents, batch = flattened(*lengths, return_seq_idx=True)
        expected = torch.cat([original(x).logits for x in documents], dim=1)
        assert_same_logits(compiled(**batch, use_cache=False).logits, expected)
    assert len(graphs.seen) == 2
