"""Memory and work stay in proportion to the tokens at hand, whatever is reserved or has gone before."""

import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import models
from layers.cache.block_table import BlockTable
from layers.cache.storage import Storage
from models.generation import compilation, scheduler
from models.replay import replayer
from tests.support.checkpoints import VOCAB, assert_same_logits, padded_batch
from tests.support.decoding import decode, solo

UNTOUCHED = 12345.0


@pytest.fixture
def touched(monkeypatch):
    """Gives a function that counts the slots that were written, in each storage that was allocated."""
    made, new_pages = [], Storage._new_pages

    def marked(*arguments):
        made.append(new_pages(*arguments))
        return made[-1].fill_(UNTOUCHED + len(made))  # so that a copy of an unused slot shows too

    monkeypatch.setattr(Storage, "_new_pages", marked)
    return lambda: [int((x != UNTOUCHED + n).flatten(2).any(dim=2).sum()) for n, x in enumerate(made, 1)]


def test_room_for_an_answer_is_never_touched(saved, touched):
    model, prompts = models.load(saved("llama")[1]), [list(range(2, 42))] * 32
    answers = models.generate(model, prompts, max_new_tokens=1024, stop_token_ids=range(VOCAB))
    assert touched() == [32 * 40] * 6  # the keys and values of three layers, each allocated once
    assert answers == [solo(model, prompts[0], 1, set())] * 32


def test_growth_copies_only_the_pages_in_use(saved, touched):
    model = models.load(saved("llama")[1])
    cache, prompts = model.new_cache(), [list(range(2, 18)), list(range(20, 36))]
    call = {"max_new_tokens": 1024, "stop_token_ids": range(VOCAB), "batch_size": 1}
    answers = models.generate(model, prompts, cache=cache, **call)
    assert touched() == [16] * 6 + [32] * 6
    expected = model(torch.tensor([p + a for p, a in zip(prompts, answers, strict=True)]))
    assert_same_logits(model(torch.tensor(answers), cache=cache), expected[:, -1:])


def test_select_and_clone_copy_only_the_pages_in_use(saved, touched):
    model, ids = models.load(saved("llama")[1], window=4096), padded_batch(50)[0]
    cache = model.new_cache()
    model(ids[:, :10], cache=cache)
    cache.select([0] * 4)
    other = cache.clone()
    assert touched() == [10] * 6 + [4 * 16] * 12
    assert_same_logits(model(ids[[0] * 4, 10:], cache=other), model(ids)[[0] * 4, 10:])


def test_recordings_stay_within_their_budget(saved, monkeypatch):
    model, ids = models.load(saved("llama")[1]), padded_batch(*[220] * 8)[0]
    chunks, expected = ids.split([n for n in range(1, 11) for _ in range(4)], dim=1), model(ids)

    def sizes_under(budget):
        monkeypatch.setattr(replayer, "MOST_BYTES", budget)
        cache, logits, sizes = model.new_cache(), [], []
        for chunk in chunks:
            logits.append(model(chunk, cache=cache))
            sizes.append(cache.replayer.nbytes)
        assert_same_logits(torch.cat(logits, dim=1), expected)
        return max(sizes), cache.replayer.replays

    whole, replays = sizes_under(2**30)
    assert whole > 8 * 55 * 3 * (4 * 48 + 72) * 4  # which a few of the layers' results take alone
    size, same = sizes_under(whole // 4)
    assert whole // 8 < size <= whole // 4 and same == replays == 10
    assert sizes_under(1000) == (0, 0)


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_the_python_for_a_prompt_does_not_grow_with_the_others(saved, monkeypatch, draft):
    model, tables, make = models.load(saved("llama")[1]), [], BlockTable._with
    monkeypatch.setattr(BlockTable, "_with", lambda *call: tables.append(None) or make(*call))

    def lines(count):
        return lines_run(lambda: models.generate(model, [[5] * 20] * count, max_new_tokens=2, draft=draft))

    assert lines(1000) < 10 * lines(100) and len(tables) == 2


@pytest.fixture
def graphs_made(monkeypatch):
    made = []
    torch.compiler.reset()
    options = {"backend": lambda graph, inputs: made.append(graph) or graph}
    monkeypatch.setattr(compilation, "compiler_options", lambda device: options)
    return made


@pytest.mark.parametrize("options", [{}, {"window": 10**9}])
def test_a_compiled_cache_grows_with_the_answer(saved, monkeypatch, graphs_made, options):
    monkeypatch.setattr(scheduler, "_RESERVED_TOKENS", 20)
    model = models.load(saved("llama")[1], **options)
    cache = model.new_cache()
    monkeypatch.setattr(model, "new_cache", lambda **options: cache)
    steps = models.stream(model, [[5, 9, 3]], max_new_tokens=10**9, compile=True)
    assert [next(steps).token for _ in range(70)] == solo(model, [5, 9, 3], 70, set())
    assert cache.nbytes == 128 * 3 * 2 * 2 * 12 * 4 and 1 <= len(graphs_made) <= 3


def test_a_fixed_cache_that_cannot_fit_is_refused(saved):
    model, ids = models.load(saved("qwen2")[1]), padded_batch(3)[0]
    with pytest.raises(ValueError, match="at most 67,108,864 tokens; got 1 rows of 1,000,000,000"):
        model(ids, cache=model.new_cache(max_length=10**9))
    with pytest.raises(ValueError, match=r"keep_first of a cache with a max_length .* got 1,000,000"):
        models.load(saved("qwen2")[1], keep_first=10**6).new_cache(max_length=8)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_places_for_kept_tokens_come_with_the_tokens(saved, family):
    whole, model = (models.load(saved(family)[1], **own) for own in ({}, {"window": 2, "keep_first": 10**6}))
    ids, cache = padded_batch(3)[0], model.new_cache()
    with Largest() as largest:
        logits = decode(model, ids, cache), model(ids)
    assert largest.elements < 10**4
    for each in logits:
        assert_same_logits(each, whole(ids))
