"""Rows of their own lengths in `stream`: each equals its solo run, and none pays for another."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import models
from models.generation import compilation, model_runner
from tests.support.checkpoints import VOCAB, assert_same_logits, padded_batch, small_model
from tests.support.decoding import greedy, solo

PROMPTS = st.lists(st.integers(2, VOCAB - 1), min_size=1, max_size=40)
MODELS = [("qwen2", {}), ("qwen3_moe", {"keep_first": 2}), ("deepseek_v3", {"window": 7, "keep_first": 3})]


@pytest.mark.parametrize(("family", "options"), MODELS)
@settings(max_examples=10)
@given(
    turns=st.lists(st.tuples(PROMPTS, PROMPTS), min_size=1, max_size=4),
    batch_size=st.sampled_from([None, 1, 2]), chunk=st.sampled_from([9, 512]),
)  # fmt: skip
def test_each_row_equals_its_solo_run(saved, monkeypatch, family, options, turns, batch_size, chunk):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", chunk)
    model, stops = models.load(saved(family)[1], **options), set(range(0, VOCAB, 5))
    call = {"max_new_tokens": 6, "stop_token_ids": stops, "batch_size": batch_size}
    firsts, seconds = map(list, zip(*turns, strict=True))
    answers, cache = [solo(model, prompt, 6, stops) for prompt in firsts], model.new_cache()
    assert models.generate(model, firsts, **call) == answers
    assert models.generate(model, firsts, cache=cache, **call) == answers
    rows = list(zip(firsts, answers, seconds, strict=True))
    continued = models.generate(
        model, [answer[-1:] + second for _, answer, second in rows], cache=cache, **call
    )
    assert continued == [solo(model, first + answer + second, 6, stops) for first, answer, second in rows]


RULES = {
    "dynamic": {"rope_type": "dynamic", "factor": 8.0},
    "longrope": {
        "rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [9.0] * 6, "factor": 4.0,
        "original_max_position_embeddings": 12,
    },
}  # fmt: skip


@pytest.fixture(params=RULES)
def following(request, tmp_path):
    """A transformers model whose rule follows the length past 12 tokens, saved in `tmp_path`."""
    peer = small_model("mistral", max_position_embeddings=12, rope_parameters=dict(RULES[request.param]))
    peer.save_pretrained(tmp_path)
    return peer.requires_grad_(False)


def solo_in_transformers(peer, prompt, count):
    return greedy(copy.deepcopy(peer), prompt, count)  # its rule remembers the longest call


@pytest.mark.parametrize(("chunk", "batch_size"), [(512, None), (7, None), (7, 2)])
def test_a_rule_that_follows_the_length_follows_each_row(following, tmp_path, monkeypatch, chunk, batch_size):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", chunk)
    prompts = [padded_batch(length)[0][0].tolist() for length in (3, 40, 11, 12, 25)]
    answers = models.generate(models.load(tmp_path), prompts, max_new_tokens=12, batch_size=batch_size)
    assert answers == [solo_in_transformers(following, prompt, 12) for prompt in prompts]


def test_such_a_rule_follows_each_row_in_a_graph_and_after_a_mask(following, tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "compiler_options", lambda device: {"backend": "eager"})
    model, (ids, mask, _) = models.load(tmp_path), padded_batch(2, 11)
    cache = model.new_cache(max_length=32)
    model(ids[:, :-1], attention_mask=mask[:, :-1], cache=cache)
    expected = [solo_in_transformers(following, own[own > 0].tolist(), 14) for own in ids]
    call = {"prompts": ids[:, -1:].tolist(), "max_new_tokens": 14}
    assert models.generate(model, cache=cache.clone(), **call) == expected
    assert models.generate(model, cache=cache, compile=True, **call) == expected


def test_such_a_rule_reads_a_long_prompt_in_chunks(following, tmp_path, monkeypatch):
    monkeypatch.setattr(model_runner, "PREFILL_CHUNK", 8)
    model, ids, seen = models.load(tmp_path, keep_first=2), padded_batch(61)[0], []
    expected = model(ids)[:, -1:]
    model.register_forward_hook(lambda module, inputs, logits: seen.append((inputs[0].numel(), logits)))
    models.generate(model, ids.tolist(), max_new_tokens=1)
    assert [count for count, _ in seen] == [8] * 7 + [5]
    assert_same_logits(seen[-1][1], expected)


def test_no_token_is_padding_and_the_next_prompt_takes_a_finished_row(saved):
    model, fed = models.load(saved("llama")[1]), []
    prompts, stops = [list(range(2, 2 + n)) for n in (60, 2, 9, 4, 30)], range(0, VOCAB, 7)
    model.register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].numel()))
    steps = list(models.stream(model, prompts, max_new_tokens=12, stop_token_ids=stops, batch_size=2))
    assert sum(fed) == sum(map(len, prompts)) + len(steps) - len(prompts)
    running, counts = set(), []
    for step in steps:
        running.add(step.row)
        counts.append(len(running))
        running -= {step.row} if step.finish_reason else set()
    assert max(counts) == 2 and len({step.finish_reason for step in steps}) == 3
    assert len(fed) <= (len(steps) + 12) // 2


def test_memory_is_that_of_the_running_rows(saved, monkeypatch):
    model = models.load(saved("llama")[1])
    cache = model.new_cache()
    monkeypatch.setattr(model, "new_cache", lambda **options: cache)
    sizes = [cache.nbytes for _ in models.stream(model, [[5] * 30] * 40, max_new_tokens=2, batch_size=2)]
    assert max(sizes) == sizes[0] == 2 * 32 * 3 * 2 * 2 * 12 * 4


def test_length_and_rewind_count_rows_as_if_they_were_padded(saved):
    model, prompts = models.load(saved("qwen2")[1]), [[5, 9], [7, 3, 8, 21, 4, 60, 2]]
    free, cache = models.generate(model, prompts, max_new_tokens=6), model.new_cache(rollback=9)
    stop = next(token for token in free[1][1:4] if token not in free[0])
    answers = models.generate(model, prompts, max_new_tokens=6, stop_token_ids=[stop], cache=cache)
    assert cache.length == 7 + 5 and len(answers[1]) < 5
    models.generate(model, [[4, 4, 4], [6]], max_new_tokens=2, cache=cache)
    assert cache.length == 12 + 3 + 1
    longest_alone = cache.clone()
    longest_alone.select([1])
    assert longest_alone.length == 16

    for n, kept in ((4, (5, len(answers[1]) - 1)), (5, (0, 0))):
        cache.rewind(n)
        logits = model(torch.tensor([[11], [11]]), cache=cache.clone())
        for row, count in enumerate(kept):
            text = prompts[row] + answers[row][:count] + [11]
            assert_same_logits(logits[row], model(torch.tensor([text]))[0, -1:])


def test_a_masked_cache_goes_on_with_rows_of_unequal_length(saved):
    model = models.load(saved("mistral")[1], keep_first=3)
    cache, turns = model.new_cache(), [list(range(2, 30)), [8, 9]]
    model(
        torch.tensor([[4, 5, 6], [0, 0, 7]]), attention_mask=torch.tensor([[1, 1, 1], [0, 0, 1]]), cache=cache
    )
    expected = [solo(model, text, 5, set()) for text in ([4, 5, 6, *turns[0]], [7, *turns[1]])]
    assert models.generate(model, turns, max_new_tokens=5, cache=cache) == expected


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}])
def test_logits_that_overflow_are_an_error(saved, options):
    model = models.load(saved("llama")[1], dtype=torch.float16)
    model.model.layers[0].mlp.down_proj.weight *= 1e6
    with pytest.raises(FloatingPointError, match=r"torch\.float16; try a dtype of bfloat16 or float32"):
        models.generate(model, [[3, 4]], max_new_tokens=2, **options)


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.2}, {"temperature": 1.0}])
@pytest.mark.parametrize("prompts", [[[3, 4]], [[3, 4], [5, 6, 7]]])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "sign"), [([7], 1), ([7, 9], 1), (range(VOCAB), -1)])
def test_logits_that_overflow_to_infinity_are_an_error(saved, tokens, sign, dtype, prompts, options):
    model = models.load(saved("llama")[1], dtype=dtype)
    model.model.norm.register_forward_hook(lambda *call: call[2].abs())
    model.register_forward_hook(lambda *call: call[2].clone())
    model.lm_head.weight[list(tokens)] = sign * torch.finfo(dtype).max / 2
    logits = model(torch.tensor(prompts[:1]), cache=model.new_cache())
    assert (logits[..., list(tokens)] == sign * torch.inf).all() and not logits.isnan().any()
    with pytest.raises(FloatingPointError, match=f"not finite in {dtype}"):
        models.generate(model, prompts, max_new_tokens=2, **options)


def test_a_hook_on_the_head_may_force_a_token_with_an_infinity(saved):
    model = models.load(saved("llama")[1])
    model.lm_head.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(7), torch.inf))
    assert models.generate(model, [[3, 4]], max_new_tokens=3) == [[7, 7, 7]]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.2}])
def test_a_hook_may_force_a_token_with_an_infinity(saved, options):
    model = models.load(saved("llama")[1], dtype=torch.float16)
    model.register_forward_hook(lambda *call: call[2].index_fill(-1, torch.tensor(7), torch.inf))
    assert models.generate(model, [[3, 4]], max_new_tokens=3, **options) == [[7, 7, 7]]


def test_hooks_may_change_a_call_in_which_all_rows_are_alike(saved):
    model, lengths = models.load(saved("llama")[1]), []
    expected = models.generate(model, [[3, 4, 6]], max_new_tokens=8)

    def doubled_and_masked(module, args, kwargs):
        ids = args[0].repeat(2, 1)
        return (ids,), {**kwargs, "attention_mask": (ids != 5) | (kwargs["cache"].length > 0)}

    model.register_forward_pre_hook(doubled_and_masked, with_kwargs=True)
    model.register_forward_hook(lambda *call: call[2][:1])
    model.model.layers[1].self_attn.attention.register_forward_pre_hook(
        lambda module, args, kwargs: lengths.append(kwargs["cache"].length), with_kwargs=True
    )
    assert models.generate(model, [[3, 4, 5, 6]], max_new_tokens=8) == expected
    assert lengths == [0, *range(4, 11)]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize(
    ("name", "hook", "message"),
    [
        ("", lambda args, kwargs: ((args[0].repeat(2, 1),), kwargs), "was planned for"),
        ("", lambda args, kwargs: (args, {**kwargs, "attention_mask": args[0] > 3}), "planned already"),
        (
            "attention",
            lambda args, kwargs: (tuple(x if x is None else x[:, :2] for x in args), kwargs),
            "got",
        ),
        ("attention", lambda args, kwargs: (args, {**kwargs, "key_mask": torch.ones(1, 5)}), "no key_mask"),
    ],
)
def test_a_hook_that_departs_from_a_planned_step_is_refused(saved, family, name, hook, message):
    model = models.load(saved(family)[1])
    module = model.model.layers[0].self_attn.attention if name else model
    module.register_forward_pre_hook(lambda _, *call: hook(*call), with_kwargs=True)
    with pytest.raises(ValueError, match=message):
        models.generate(model, [[3, 4], [5, 6, 7]], max_new_tokens=2)
