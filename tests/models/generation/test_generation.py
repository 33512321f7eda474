"""Generation on small random models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import models
from models.generation import model_runner
from tests.support.checkpoints import DECODERS, padded_batch, small_model
from tests.support.decoding import greedy

PROMPTS = [[5, 9], [7, 3, 8, 21, 4, 60, 2, 33, 90]]


@pytest.mark.parametrize("family", DECODERS)
def test_each_row_equals_a_solo_run_of_transformers(saved, monkeypatch, family):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", 4)
    peer, folder = saved(family)
    assert models.generate(models.load(folder), PROMPTS, max_new_tokens=16) == [
        greedy(peer, p, 16) for p in PROMPTS
    ]


def test_a_rule_that_follows_the_length_sees_the_whole_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", 4)
    peer = small_model(
        "llama", max_position_embeddings=8, rope_parameters={"rope_type": "dynamic", "factor": 8.0}
    )
    peer.save_pretrained(tmp_path)
    prompt = padded_batch(40)[0][0].tolist()
    assert models.generate(models.load(tmp_path), [prompt], max_new_tokens=12) == [greedy(peer, prompt, 12)]


def test_rows_stop_on_their_own_and_the_cache_goes_on(saved):
    peer, folder = saved("llama")
    model, free = models.load(folder), [greedy(peer, prompt, 6) for prompt in PROMPTS]
    stop = next(token for token in free[0] if token not in free[1])
    answers, cache = [free[0][: free[0].index(stop) + 1], free[1]], model.new_cache()
    steps = list(models.stream(model, PROMPTS, max_new_tokens=6, stop_token_ids=[stop], cache=cache))
    for row, reason in enumerate(("stop", "length")):
        own = [step for step in steps if step.row == row]
        assert [step.token for step in own] == answers[row]
        assert [step.finish_reason for step in own] == [None] * (len(own) - 1) + [reason]
    turns = [[answers[0][-1], 11, 12], [answers[1][-1]]]
    expected = [greedy(peer, p + a[:-1] + t, 5) for p, a, t in zip(PROMPTS, answers, turns, strict=True)]
    assert models.generate(model, turns, max_new_tokens=5, cache=cache) == expected

    model.stop_token_ids = (stop,)
    assert models.generate(model, PROMPTS, max_new_tokens=6) == answers
    assert models.generate(model, PROMPTS, max_new_tokens=6, stop_token_ids=()) == free


@pytest.mark.parametrize("filters", [{"top_k": 30, "top_p": 0.9}, {"top_k": 97, "top_p": 0.9, "min_p": 0.4}])
def test_sampling_equals_transformers_row_by_row(saved, filters):
    peer, folder = saved("mistral")
    options = {"temperature": 0.8, "repetition_penalty": 1.3, **filters}
    model, expected = models.load(folder), []
    for prompt in PROMPTS:
        torch.manual_seed(7)
        expected.append(greedy(peer, prompt, 12, do_sample=True, **options))
    state = torch.get_rng_state()
    assert models.generate(model, PROMPTS, max_new_tokens=12, seed=7, **options) == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert models.generate(model, PROMPTS, max_new_tokens=12, seed=8, **options) != expected


@pytest.mark.parametrize("batch_size", [None, 2])
def test_each_prompt_may_have_its_own_seed(saved, batch_size):
    peer, folder = saved("mistral")
    seeds, options, expected = [4, 5, 4], {"temperature": 1.0, "top_k": 50}, []
    for seed in seeds:
        torch.manual_seed(seed)
        expected.append(greedy(peer, PROMPTS[0], 8, do_sample=True, **options))
    ours = models.generate(
        models.load(folder), PROMPTS[:1] * 3, max_new_tokens=8, seed=seeds, batch_size=batch_size, **options
    )
    assert ours == expected and ours[0] != ours[1]


def test_greedy_limits(saved):
    peer, folder = saved("mistral")
    model = models.load(folder)
    penalized = [greedy(peer, prompt, 20, repetition_penalty=2.0) for prompt in PROMPTS]
    assert models.generate(model, PROMPTS, max_new_tokens=20, repetition_penalty=2) == penalized
    assert models.generate(model, PROMPTS, max_new_tokens=5, temperature=1e-42) == [
        greedy(peer, p, 5) for p in PROMPTS
    ]
    assert models.generate(model, PROMPTS, max_new_tokens=0) == [[], []]
    assert models.generate(model, [], max_new_tokens=3) == []


@pytest.mark.parametrize(
    ("family", "options"), [("qwen2_moe", {}), ("deepseek_v3", {"window": 6, "keep_first": 2})]
)
def test_compiled_decoding_is_one_graph(saved, family, options):
    model = models.load(saved(family)[1], rotary="torchair", **options)
    expected = models.generate(model, PROMPTS, max_new_tokens=150)  # past the table, and around the ring
    steps = models.stream(model, PROMPTS, max_new_tokens=150, compile=True)
    tokens = [next(steps).token for _ in range(4)]
    with torch.compiler.set_stance("fail_on_recompile"):
        tokens += [step.token for step in steps]
    assert [tokens[0::2], tokens[1::2]] == expected


def test_a_decode_step_reads_nothing_from_the_device(saved):
    model = models.load(saved("qwen2")[1], device="meta", window=4, keep_first=1)  # any read fails on meta
    ids, cache = torch.ones(2, 9, dtype=torch.long, device="meta"), model.new_cache()
    model(ids, attention_mask=ids, cache=cache)
    assert model(ids[:, :1], cache=cache).shape == (2, 1, 97)


def test_two_threads_share_a_model(saved):
    model = models.load(saved("qwen3_moe")[1])
    prompts = [padded_batch(length)[0].tolist() for length in range(100, 400, 50)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda prompt: models.generate(model, prompt, max_new_tokens=10), prompts))
    assert results == [models.generate(model, prompt, max_new_tokens=10) for prompt in prompts]


def test_a_paused_stream_leaves_gradients_on(saved):
    steps = models.stream(models.load(saved("llama")[1]), PROMPTS, max_new_tokens=3)
    next(steps)
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "hello"}, "got str"),
        ({"prompts": [1, 2]}, "prompt 0 must be a list"),
        ({"prompts": [[1], []]}, "prompt 1 must be a list of at least one"),
        ({"prompts": [[97]]}, "got 97"),
        ({"prompts": [[1.5]]}, "got 1.5"),
        ({"max_new_tokens": -1}, "got -1"),
        ({"temperature": -1}, "temperature .* got -1"),
        ({"top_k": 0}, "top_k .* got 0"),
        ({"top_p": 1.5}, "top_p .* got 1.5"),
        ({"repetition_penalty": 0}, "repetition_penalty .* got 0"),
        ({"min_p": 1.5}, "min_p .* got 1.5"),
        ({"min_p": -0.1}, "min_p .* got -0.1"),
        ({"seed": [1]}, "each of the 2 prompts, got 1"),
        ({"seed": [1, None]}, "seed 1 .* got None"),
        ({"seed": "x"}, "seed .* got 'x'"),
        ({"stop_token_ids": 3}, "got 3"),
        ({"batch_size": 0}, "batch_size .* got 0"),
        ({"compile": True}, "max_length"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_step(saved, arguments, message):
    model = models.load(saved("llama")[1])
    with pytest.raises(ValueError, match=message):
        models.stream(
            model, **{"prompts": PROMPTS, "max_new_tokens": 2, "cache": model.new_cache(), **arguments}
        )
