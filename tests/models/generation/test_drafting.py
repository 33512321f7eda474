"""Draft tokens change how many steps an answer takes, and nothing else."""

import functools
import itertools
import json
import random
import re
import shutil
from array import array

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import models
from layers.cache.manager import CacheManager
from models.generation import compilation
from models.generation.sampler import Sampler
from models.generation.speculative import drafter, proposers
from models.generation.speculative.draft_length import DraftLength
from tests.support.checkpoints import STATEFUL, VOCAB, assert_same_logits, small_model
from tests.support.command import (
    pipe,  # noqa: F401
    random_model,  # noqa: F401
    tokenizer,  # noqa: F401
)
from tests.support.folders import edit_json
from tests.support.interrupts import Interrupter
from tests.support.kernels import instruction_set  # noqa: F401
from tests.support.ranks import on_ranks

PROMPTS = [[5, 9], [7, 3, 8, 21, 4, 60, 2, 33, 90, 7, 3, 8, 21, 4, 60, 2, 33, 90, 7], [11]]
SAMPLING = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.3, "seed": 3}


class Restless(DraftLength):
    """Proposes whether it pays or not, as on these tiny models it never does."""

    most = 5

    def __init__(self, relative_cost):
        super().__init__(relative_cost)
        self.random = random.Random(0)

    def starts(self, rows, chance):
        self.wanted = self.random.choice([0, 1, 2, *[self.most] * 5])
        return self.wanted > 0

    def goes_on(self, rows, chance):
        self.wanted -= 1
        return self.wanted > 0

    def worth_verifying(self, rows, chances):
        return len(chances) - (self.random.random() < 0.2) if chances else 0


@pytest.fixture
def accepted(monkeypatch):
    """Make every run propose. List how many draft tokens each row accepted in each verify step."""
    steps, accept = [], CacheManager.accept
    monkeypatch.setattr(drafter, "DraftLength", Restless)

    def noting(manager, plan, places):
        if not hasattr(plan, "taken"):
            plan.taken = dict.fromkeys(places, -1)
            steps.append(plan.taken)
        plan.taken.update({row: plan.taken[row] + 1 for row in places})
        return accept(manager, plan, places)

    monkeypatch.setattr(CacheManager, "accept", noting)
    return steps


def counts(steps):
    return {count for step in steps for count in step.values()}


def pair(folder, error=0.2, **options):
    """A model, and a draft that agrees with it more often than not."""
    model, draft = (models.load(folder, **options) for _ in range(2))
    weight = draft.lm_head.weight
    draft.lm_head.weight = torch.nn.Parameter(weight + error * weight.std() * torch.randn_like(weight), False)
    return model, draft


def assert_alike(model, cache, plain, rewind=0):
    assert (cache.length, cache.manager.lengths()) == (plain.length, plain.manager.lengths())
    ids, logits = torch.tensor([[4, 5, 6]] * len(plain.manager.lengths())), []
    for own in (cache.clone(), plain.clone()):
        own.rewind(rewind)
        logits.append(model(ids, cache=own))
    assert_same_logits(*logits)


MODELS = [
    ("qwen2", {}),
    ("qwen3_moe", {"keep_first": 4}),
    ("deepseek_v3", {"window": 16, "keep_first": 3}),
    *((family, {}) for family in STATEFUL if family not in ("qwen3_next", "qwen3_5_moe", "qwen4")),
]


@pytest.mark.parametrize(("family", "options"), MODELS)
def test_rows_accept_their_own_numbers_and_take_each_others_places(saved, accepted, family, options):
    model, draft = pair(saved(family)[1], **options)
    call = {"max_new_tokens": 18, "batch_size": 2, "stop_token_ids": [13]}
    assert models.generate(model, PROMPTS, draft=draft, **call) == models.generate(model, PROMPTS, **call)
    assert 0 in counts(accepted) and any(max(own.values()) > min(own.values()) + 1 for own in accepted)


@pytest.mark.parametrize(("family", "options"), [*MODELS, ("qwen3_next", {})])
def test_four_bits_give_the_very_logits_of_a_plain_run(
    saved, accepted, instruction_set, monkeypatch, family, options
):
    """Inputs that are rounded to int8 would magnify a difference in any last bit."""
    monkeypatch.setattr(Restless, "most", 15)
    model, draft = pair(saved(family)[1], 0.05, quantize="int4", **options)
    seen, call = [], {"max_new_tokens": 18, "stop_token_ids": ()}
    model.lm_head.register_forward_hook(lambda _, x, logits: seen.append(logits.flatten(0, -2).clone()))
    plain, logits = models.generate(model, PROMPTS, **call), torch.cat(seen)
    seen.clear()
    assert models.generate(model, PROMPTS, draft=draft, **call) == plain and max(counts(accepted)) > 2
    assert (logits[:, None] == torch.cat(seen)).all(dim=-1).any(dim=1).all()


@pytest.mark.parametrize(("family", "options"), MODELS)
def test_a_callers_cache_is_that_of_a_plain_run_at_every_step(saved, accepted, monkeypatch, family, options):
    """No ring has room for 15 draft tokens, and a recurrent state has no copy to go back to."""
    monkeypatch.setattr(Restless, "most", 15)
    model, draft = pair(saved(family)[1], 0.05, **options)
    cache, plain = model.new_cache(), model.new_cache()
    run = functools.partial(models.stream, model, PROMPTS[:2], max_new_tokens=18)
    for number, steps in enumerate(zip(run(cache=cache, draft=draft), run(cache=plain), strict=True)):
        assert steps[0] == steps[1] and cache.manager.lengths() == plain.manager.lengths()
        if number % 18 == 17:
            assert_alike(model, cache, plain)
    assert cache.nbytes == plain.nbytes and max(counts(accepted)) > 2


@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "qwen4"])
def test_replayed_verify_steps_leave_all_of_a_rollback(saved, accepted, monkeypatch, family):
    monkeypatch.setattr(Restless, "most", 2)
    model, draft = pair(saved(family)[1])
    cache, plain = model.new_cache(rollback=3), model.new_cache(rollback=3)
    run = functools.partial(models.generate, model, PROMPTS[:1], max_new_tokens=40)
    assert run(cache=cache, draft=draft) == run(cache=plain)
    assert cache.replayer.replays > 39 - sum(sum(step.values()) + 1 for step in accepted)  # the plain steps
    assert_alike(model, cache, plain, rewind=3)


@settings(max_examples=8)
@given(
    prompts=st.lists(st.lists(st.integers(2, 6), min_size=1, max_size=30), min_size=1, max_size=3),
    count=st.integers(1, 14), batch_size=st.sampled_from([None, 1, 2]), lookup=st.booleans(),
    options=st.sampled_from([{}, {"repetition_penalty": 1.2}, SAMPLING]), padded=st.booleans(),
)  # fmt: skip
def test_any_call_gives_the_plain_tokens(
    saved, accepted, prompts, count, batch_size, lookup, options, padded
):
    model, draft = pair(saved("qwen2")[1], keep_first=2)
    call = {
        "max_new_tokens": count,
        "batch_size": batch_size,
        "stop_token_ids": range(0, VOCAB, 19),
        **options,
    }
    run, draft = functools.partial(models.generate, model, prompts, **call), "lookup" if lookup else draft
    assert run(draft=draft) == run()
    cache = model.new_cache(rollback=4, max_length=max(map(len, prompts)) + count + 5)
    if padded:
        mask = torch.tensor([[0, 1, 0]] * len(prompts))
        model(7 * mask, attention_mask=mask, cache=cache)
    plain = cache.clone()
    assert run(draft=draft, cache=cache) == run(cache=plain)
    assert_alike(model, cache, plain, rewind=min(4, plain.length))


def test_a_full_cache_gives_as_many_tokens_as_without_a_draft(saved, accepted):
    model, tokens = models.load(saved("llama")[1]), []
    with pytest.raises(ValueError, match="past the cache's max_length 12"):
        cache = model.new_cache(max_length=12)
        tokens += (
            s.token for s in models.stream(model, [[5, 9]], max_new_tokens=99, cache=cache, draft=model)
        )
    assert [tokens] == models.generate(model, [[5, 9]], max_new_tokens=11) and accepted


def test_a_cache_that_its_owner_changes_between_steps(saved, accepted):
    model = models.load(saved("llama")[1])

    def run(draft):
        cache, tokens = model.new_cache(), []
        for step in models.stream(model, [[5, 9, 4]], max_new_tokens=20, cache=cache, draft=draft):
            tokens.append(step.token)
            cache.rewind(2 * (len(tokens) % 6 == 0))
        return tokens

    assert run(model) == run(None) and accepted


@pytest.mark.parametrize("family", ["mistral", "qwen3_5"])
def test_an_interrupt_anywhere_leaves_the_cache_of_a_plain_run(saved, accepted, monkeypatch, family):
    monkeypatch.setattr(Restless, "most", 15)
    model, prompt = models.load(saved(family)[1]), PROMPTS[1]
    text = torch.tensor([prompt + models.generate(model, [prompt], max_new_tokens=16)[0]])
    expected, lengths = model(text), set()

    def interrupted_at(count):
        cache = model.new_cache()
        steps = models.stream(model, [prompt], max_new_tokens=16, cache=cache, draft=model)
        interrupter = Interrupter(count)
        list(itertools.islice(steps, 2))
        interrupter.run(lambda: list(itertools.islice(steps, 3)))
        lengths.add(held := cache.length)
        assert_same_logits(model(text[:, held:], cache=cache), expected[:, held:])
        return count - interrupter.countdown

    events = interrupted_at(10**9)
    for count in range(1, events, events // 12):
        interrupted_at(count)
    assert len(lengths) > 2 and max(counts(accepted)) >= 3


@pytest.mark.parametrize(
    "rule",
    [
        {"rope_type": "dynamic", "factor": 8.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6, "factor": 4.0},
    ],
)
def test_a_rule_that_follows_the_length(tmp_path, accepted, rule):
    lengths = {"original_max_position_embeddings": 12} if rule["rope_type"] == "longrope" else {}
    small_model("mistral", max_position_embeddings=12, rope_parameters={**rule, **lengths}).save_pretrained(
        tmp_path
    )
    model, draft = pair(tmp_path, 0.05, keep_first=2)
    run = functools.partial(models.generate, model, [[5, 9], [7] * 6, [11]], max_new_tokens=25, batch_size=2)
    assert run(draft=draft) == run() and max(counts(accepted)) > 2


def test_hooks_see_every_draft_token_and_may_change_its_logits(saved, accepted):
    model, draft = pair(saved("llama")[1])
    model.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.arange(0, VOCAB, 2), -torch.inf))
    model.model.layers[1].mlp.register_forward_hook(lambda *call: 1.1 * call[2])
    run = functools.partial(models.generate, model, PROMPTS, max_new_tokens=15)
    assert run(draft=draft) == run() and max(counts(accepted)) > 0


def test_both_models_decode_as_graphs(tmp_path, accepted, monkeypatch):
    small_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    (model, draft), calls = pair(tmp_path, rotary="torchair"), []

    def counting(graph, inputs):
        return lambda *tensors: calls.append(graph) or graph(*tensors)

    monkeypatch.setattr(compilation, "compiler_options", lambda device: {"backend": counting})
    run = functools.partial(models.generate, model, PROMPTS[:1], max_new_tokens=30)
    assert run(draft=draft, compile=True) == run() and len(calls) > 20 and max(counts(accepted)) > 1


def drafting_on_a_rank(mesh, folder):
    whole, part, widths = models.load(folder), models.load(folder, device_mesh=mesh), []
    part.register_forward_pre_hook(lambda module, inputs: widths.append(inputs[0].numel()))
    sampled = {"prompts": [list(range(VOCAB))], "max_new_tokens": 20, **SAMPLING}
    looping = {"prompts": [[5, 9]], "max_new_tokens": 80}  # long enough for the real rule to see lookup pay
    for draft, drafter.DraftLength, call in (("lookup", DraftLength, looping), (whole, Restless, sampled)):
        widths.clear()
        assert models.generate(part, draft=draft, **call) == models.generate(whole, **call)
        assert max(widths[1:]) > 1
    with pytest.raises(ValueError, match="the draft is sharded"):
        models.generate(whole, draft=part, **call)


def test_ranks_take_the_same_steps(saved, tmp_path):
    on_ranks(drafting_on_a_rank, 2, tmp_path, saved("llama")[1])


def test_the_draft_replays_its_steps_and_runs_each_token_once(saved, accepted, monkeypatch):
    model, draft, fed = *pair(saved("llama")[1], 0), []
    cache = draft.new_cache(rollback=15)
    monkeypatch.setattr(draft, "new_cache", lambda **options: cache)
    draft.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    models.generate(model, [[5, 9]], max_new_tokens=60, draft=draft)
    assert sum(fed) <= 61 and cache.replayer.replays > 0.7 * len(fed)


@given(st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=40))
def test_lookup_follows_the_latest_longest_match(text):
    matches = [
        (n, end) for n in (1, 2, 4, 8, 16) for end in range(n, len(text)) if text[end - n : end] == text[-n:]
    ]
    assert proposers._look_up(array("i", text)).token == (text[max(matches)[1]] if matches else -1)


@pytest.mark.parametrize("sizes", [(12_800, 12_864), (12_864, 12_800)])
def test_sisters_may_pad_one_vocabulary_differently(tmp_path, accepted, sizes):
    for size in sizes:
        small_model("llama", vocab_size=size, num_hidden_layers=1).save_pretrained(tmp_path / str(size))
    model, draft = (models.load(tmp_path / str(size)) for size in sizes)
    draft.lm_head.weight[12_800:] *= 9
    run = functools.partial(models.generate, model, [[5, sizes[0] - 1]], max_new_tokens=6, **SAMPLING)
    assert run(draft=draft) == run() and accepted


def test_bad_drafts_are_refused_before_the_first_step(saved, tmp_path):
    small_model("llama", vocab_size=VOCAB + 1).save_pretrained(tmp_path)
    peer, folder = saved("llama")
    for draft, message in [
        (models.load(tmp_path), "another vocabulary: 98 tokens, and the model 97"),
        (models.load(folder, device="meta"), "meta device"),
        ("Qwen/Qwen3-0.6B", "a model from load.*or 'lookup', got 'Qwen/Qwen3-0.6B'"),
        (peer, "got LlamaForCausalLM"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.stream(models.load(folder), PROMPTS, max_new_tokens=2, draft=draft)


def exact_chances(model, prompt, count, temperature, top_k, top_p, repetition_penalty):
    """Of every answer, worked out from the definitions."""
    chances = {(): 1.0}
    for _ in range(count):
        longer = {}
        for answer, chance in chances.items():
            text = [*prompt, *answer]
            scores = model(torch.tensor([text]))[0, -1].double()
            scores[text] *= torch.where(scores[text] > 0, 1 / repetition_penalty, repetition_penalty)
            best, tokens = (scores / temperature).topk(top_k)
            shares = best.softmax(0)
            shares = shares[shares.cumsum(0) - shares < top_p]
            for token, share in zip(tokens.tolist(), (shares / shares.sum()).tolist(), strict=False):
                longer[(*answer, token)] = chance * share
        chances = longer
    return chances


@pytest.mark.parametrize("honest", [True, False])
def test_sampled_answers_have_their_exact_chances(saved, accepted, monkeypatch, honest):
    """Pearson's test, at one in a thousand. It fails a rule that draws afresh after a rejection."""
    (model, draft), rows = pair(saved("llama")[1], 0.6), 500
    options = {"temperature": 0.7, "top_k": 3, "top_p": 0.8, "repetition_penalty": 1.4}
    monkeypatch.setattr(Restless, "starts", lambda self, *_: setattr(self, "wanted", 2) or True)
    choose, proposed = Sampler._choose_for, {}

    def drawing_again(sampler, sampling, scores, ahead):
        token = choose(sampler, sampling, scores.clone(), ahead)
        if ahead is not None:
            return proposed.setdefault(id(sampling), token)
        return (
            token if proposed.pop(id(sampling), token) == token else choose(sampler, sampling, scores, None)
        )

    if not honest:
        monkeypatch.setattr(Sampler, "_choose_for", drawing_again)
    answers = models.generate(model, [[5, 9]] * rows, max_new_tokens=3, draft=draft, **options)
    chances = exact_chances(model, [5, 9], 3, **options)
    seen = torch.tensor([answers.count(list(answer)) for answer in chances])
    expected = rows * torch.tensor(list(chances.values()))
    statistic = ((seen - expected) ** 2 / expected).sum()
    chance = torch.special.gammaincc(torch.tensor((len(chances) - 1) / 2), statistic / 2)
    assert expected.min() > 2 and counts(accepted) == {0, 1}
    assert seen.sum() == rows and (chance > 1e-3 if honest else chance < 1e-5), chance


def test_the_global_seed_repeats_a_run_whatever_the_draft_length(saved, accepted, monkeypatch):
    (model, draft), answers = pair(saved("llama")[1]), []
    for most in (1, 6):
        monkeypatch.setattr(Restless, "most", most)
        torch.manual_seed(5)
        answers.append(models.generate(model, PROMPTS, max_new_tokens=9, temperature=1.0, draft=draft))
    assert answers[0] == answers[1]


def test_a_seed_for_each_prompt_gives_the_plain_tokens(saved, accepted):
    model, draft = pair(saved("llama")[1])
    options = {**SAMPLING, "seed": [1, 2, 3], "batch_size": 2}
    run = functools.partial(models.generate, model, PROMPTS[:1] * 3, max_new_tokens=12, **options)
    assert run(draft=draft) == run() and max(counts(accepted)) > 0


@pytest.mark.parametrize("window", [(), ("--window", 9)])
def test_a_chat_keeps_the_drafts_cache(in_process, random_model, pipe, accepted, monkeypatch, window):
    flags, runs, fed = ("--model", random_model, "--chat", "--max-new-tokens", 12, *window), [], []
    (random_model / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:"
    )
    lacking = proposers.DraftModel._lacking
    monkeypatch.setattr(proposers.DraftModel, "_lacking", lambda *call: fed.append(lacking(*call)) or fed[-1])
    for draft in ((), ("--draft", random_model)):
        pipe(b"Why is a rope made of many twisted fibres\nand not of one?\nWhy?\n")
        runs.append(in_process(*flags, *draft))
    assert runs[0].out == runs[1].out and runs[1].err.count("draft tokens accepted") >= 2
    assert sum(len(tokens) > 40 for tokens in fed) == 1


def test_check_explain_and_stop_texts(in_process, random_model, accepted):
    flags = "--model", random_model, "--prompt", "Why?", "--prompt", "A rope", "--max-new-tokens", 14
    stop = next(x for x in in_process(*flags).out[5:] if x.isalnum())
    out, err = in_process(*flags, "--stop", stop, "--draft", random_model, "--check", "--explain")
    assert out == in_process(*flags, "--stop", stop).out and accepted
    assert err.count("tokens equal those of transformers") == 2 and "draft:\n  prefill:" in err


def test_quantize_applies_to_the_draft_too(in_process, random_model, accepted):
    flags = (
        "--model",
        random_model,
        "--raw",
        "--prompt",
        "A rope",
        "--max-new-tokens",
        20,
        "--quantize",
        "int4",
    )
    out, err = in_process(*flags, "--draft", random_model)
    assert out == in_process(*flags).out != in_process(*flags[:-2]).out
    assert re.search(r", (\d+) of \1 draft tokens accepted", err)


def test_the_command_compares_the_tokenizers(in_process, random_model, tmp_path):
    draft = shutil.copytree(random_model, tmp_path / "draft")
    flags = "--model", random_model, "--prompt", "Why?", "--max-new-tokens", 3, "--draft"
    small_model("llama", vocab_size=300).save_pretrained(draft)
    assert in_process(*flags, draft).out == in_process(*flags[:-1]).out
    stored = json.loads((draft / "tokenizer.json").read_text())["model"]
    stored["vocab"].update(a=stored["vocab"]["b"], b=stored["vocab"]["a"])
    edit_json(draft / "tokenizer.json", model=stored)
    assert "another vocabulary: 256 tokens, among which 2 of" in in_process(*flags, draft, status=1).err
    assert f"error: --draft {tmp_path}: " in in_process(*flags, tmp_path, status=1).err
