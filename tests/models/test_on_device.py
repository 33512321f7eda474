"""Whole models on the accelerator that `--device` names, against the same checkpoint on the CPU."""

import copy

import pytest
import torch

import models
from layers.hf import patch
from tests.support.checkpoints import DECODERS, STATEFUL, assert_same_logits, padded_batch
from tests.support.decoding import assert_greedy, in_chunks

PROMPTS = [list(range(2, 40)), [7, 5], [9, 4, 3, 8, 20]]
FAMILIES = [*DECODERS, *STATEFUL]


@pytest.fixture
def accelerator(request):
    name = request.config.getoption("--device")
    if name == "cpu":
        pytest.skip("needs --device cuda or npu")
    return name


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_logits_with_padding_and_a_cache(saved, accelerator, family):
    folder, (ids, mask, _) = saved(family)[1], padded_batch(30, 21)
    expected, real = models.load(folder)(ids, attention_mask=mask), mask.bool()
    model, ids, mask = models.load(folder, device=accelerator), ids.to(accelerator), mask.to(accelerator)
    assert_same_logits(model(ids, attention_mask=mask).cpu()[real], expected[real])
    assert_same_logits(in_chunks(model, ids, [12, 1, 1, 14, 1, 1], mask).cpu()[real], expected[real])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_float32_generation_with_rows_that_come_and_go(saved, accelerator, family, draft):
    folder = saved(family)[1]
    model = models.load(folder, device=accelerator)
    answers = models.generate(model, PROMPTS, max_new_tokens=12, batch_size=2, draft=draft, stop_token_ids=())
    assert_greedy(models.load(folder), PROMPTS, answers, 1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("options", "compile"),
    [({}, False), ({}, True), ({"window": 6, "keep_first": 3}, False), ({"quantize": "int4"}, False)],
)
def test_float16_generation(saved, accelerator, family, options, compile):
    folder = saved(family)[1]
    model = models.load(folder, device=accelerator, dtype=torch.float16, **options)
    answers = models.generate(model, PROMPTS, max_new_tokens=12, compile=compile)
    assert_greedy(models.load(folder, backend="reference", **options), PROMPTS, answers, 0.02)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_quantized_experts_decode_without_a_wait(saved, accelerator, family):
    folder, ids = saved(family)[1], torch.tensor([PROMPTS[0]])
    model = models.load(folder, device=accelerator, quantize="int8")
    oracle = models.load(folder, backend="reference", quantize="int8")
    cache, mode = model.new_cache(), torch.get_device_module(accelerator).set_sync_debug_mode
    model(ids[:, :-1].to(accelerator), cache=cache)
    model.model.layers[0].register_forward_pre_hook(lambda *_: mode("error"))
    model.model.layers[-1].register_forward_hook(lambda *_: mode("default"))
    try:
        logits = model(ids[:, -1:].to(accelerator), cache=cache)
    finally:
        mode("default")
    assert_same_logits(logits.cpu(), oracle(ids)[:, -1:])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next"])
def test_a_patched_model_trains(saved, accelerator, family):
    peer, ids = copy.deepcopy(saved(family)[0]).requires_grad_(), padded_batch(13, 13)[0]
    model = copy.deepcopy(peer).to(accelerator)
    patch(model)
    for module, inputs in ((peer, ids), (model, ids.to(accelerator))):
        module(inputs, labels=inputs).loss.backward()
    for ours, theirs in zip(model.parameters(), peer.parameters(), strict=True):
        assert_same_logits(ours.grad.cpu(), theirs.grad)
