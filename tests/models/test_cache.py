"""A model's cache through copies, other processes and interrupts."""

import copy
import multiprocessing
import pickle
import random
import signal
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import models
from tests.support.checkpoints import assert_same_logits, padded_batch
from tests.support.decoding import decode
from tests.support.interrupts import Interrupter


def through_a_queue(cache):
    queue = multiprocessing.Queue()
    queue.put(cache)
    return queue.get(timeout=60)


COPIES = {
    "clone": lambda cache: cache.clone(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "pipe": lambda cache: ForkingPickler.loads(ForkingPickler.dumps(cache)),
    "queue": through_a_queue,
}


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
@pytest.mark.parametrize("way", COPIES)
def test_every_kind_of_copy_is_a_clone(saved, family, way):
    model, (ids, mask, _) = models.load(saved(family)[1]), padded_batch(40, 38)
    expected, cache = model(ids, attention_mask=mask)[:, 15:], model.new_cache()
    model(ids[:, :3], attention_mask=mask[:, :3], cache=cache)
    decode(model, ids[:, 3:15], cache)
    other, replays = COPIES[way](cache), cache.replayer.replays
    litter = [torch.full((n,), torch.nan) for n in range(1, 9000, 37)]  # takes any memory that was freed
    assert_same_logits(decode(model, ids[:, 15:], cache), expected)
    assert cache.replayer.replays == replays + 25 and all(x.isnan().all() for x in litter)
    decode(model, ids[:, :20], cache)
    assert_same_logits(decode(model, ids[:, 15:], other), expected)


def check_before_or_after(model, cache, ids, mask, before, after, expected):
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    assert not torch._C._len_torch_dispatch_stack()
    assert cache.length in (before, after)
    cache.rewind(2)
    start = cache.length
    rest = model(ids[:, start:], attention_mask=mask[:, start:], cache=cache)
    assert_same_logits(rest[mask[:, start:].bool()], expected[:, start:][mask[:, start:].bool()])


@pytest.mark.parametrize(
    ("family", "warm_up", "tokens"),
    [("qwen2", 0, 20), ("deepseek_v3", 0, 20), ("mistral", 2, 1), ("mistral", 4, 1)],
)
def test_an_interrupt_anywhere_in_a_step(saved, family, warm_up, tokens):
    """A chunk longer than the ring, with padding; the step that is recorded; and one that is replayed."""
    model, (ids, mask, _) = models.load(saved(family)[1], window=5, keep_first=2), padded_batch(46, 40)
    mask[0, 25] = 0
    expected, prepared = model(ids, attention_mask=mask), model.new_cache(rollback=2)
    model(ids[:, :18], attention_mask=mask[:, :18], cache=prepared)
    step = slice(18 + warm_up, 18 + warm_up + tokens)

    def interrupted_at(count):
        cache, interrupter = prepared.clone(), Interrupter(count)
        for i in range(18, step.start):
            model(ids[:, i, None], cache=cache)
        interrupter.run(lambda: model(ids[:, step], attention_mask=mask[:, step], cache=cache))
        check_before_or_after(model, cache, ids, mask, step.start, step.stop, expected)
        return count - interrupter.countdown

    events = interrupted_at(10**9)
    # Most densely around the commit, at the end.
    for count in {*range(1, events, events // 25), *range(max(1, events - 300), events, 12)}:
        interrupted_at(count)


def test_a_real_signal_during_generation(saved):
    model, prompts = models.load(saved("mistral")[1]), [list(range(2, 22)), [7, 8, 9]]
    expected = models.generate(model, prompts, max_new_tokens=12)
    previous, delays = signal.signal(signal.SIGALRM, signal.default_int_handler), random.Random(0)
    try:
        for _ in range(30):
            cache = model.new_cache()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(0.001, 0.02))
                models.generate(model, prompts, max_new_tokens=9, cache=cache)
                signal.pause()
            assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
            held = cache.manager.lengths() or (0, 0)
            rests = [(p + e)[n : max(n + 1, len(p))] for p, e, n in zip(prompts, expected, held, strict=True)]
            done = max(0, cache.length - 19)
            assert models.generate(model, rests, max_new_tokens=2, cache=cache) == [
                e[done : done + 2] for e in expected
            ]
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v2"])
def test_a_16_bit_cache_under_float32_activations(saved, family):
    model, ids = models.load(saved(family)[1], cache_dtype=torch.float16), padded_batch(30)[0]
    exact, narrow = model.new_cache(dtype=torch.float32), model.new_cache()
    logits = [
        torch.cat((model(ids[:, :20], cache=c), decode(model, ids[:, 20:], c)), dim=1)
        for c in (exact, narrow)
    ]
    assert (narrow.nbytes, logits[1].dtype) == (exact.nbytes // 2, torch.float32)
    assert (
        0 < (logits[1] - logits[0]).abs().max() < 4 * torch.finfo(torch.float16).eps * logits[0].abs().max()
    )
    assert narrow.replayer.replays > 0
