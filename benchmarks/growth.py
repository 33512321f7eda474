"""Measures work whose memory or time could outgrow its size: many rows, large reservations, long chats."""

import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer

import models
from benchmarks.measure import Row, Work, best_times, peak_bytes, race, seconds_of
from models.cli.arguments import DEFAULT_MODEL, parse_arguments
from models.cli.chat import Conversation
from models.cli.engine import Engine
from models.decoder import CausalLM
from models.generation.model_runner import ModelRunner
from models.generation.sampler import Sampler
from models.generation.scheduler import Request, Scheduler

_TOY = {
    "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2,
    "num_hidden_layers": 2, "vocab_size": 128, "model_type": "llama",
}  # fmt: skip
# The default model's cache, which takes 45 KiB a token.
_CACHE_SHAPE = {
    "num_hidden_layers": 30, "hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3,
    "head_dim": 64,
}  # fmt: skip
_TURN = "Tell me once more how three strands are laid into a rope, and why they do not come apart again."


def rows() -> Iterator[Row]:
    yield _rows_that_end_one_by_one()
    yield _short_answers()
    yield _beams()
    yield _many_prompts()
    yield _long_chat()


def _toy(window: int | None = None, **sizes: int) -> CausalLM:
    """Build a small random Llama and run it once, so that what a first call sets up is not measured."""
    model = models.from_config(_TOY | sizes, window=window, device=torch.get_default_device())
    model.eval().requires_grad_(False)
    models.generate(model, [[3, 4]], max_new_tokens=5, stop_token_ids=())
    return model


def _memory(work: str, run: Work, most: int) -> Row:
    peak = peak_bytes(run) / 2**20
    return Row(work, f"{peak:.0f} MiB", f"{most} MiB", peak / most, 1, at_most=True)


def _rows_that_end_one_by_one() -> Row:
    model, count = _toy(num_hidden_layers=30), 128

    def run() -> None:
        runner = ModelRunner(model, model.new_cache(), count, compile=False)
        scheduler = Scheduler(runner, Sampler(), (), batch_size=count, recycled=True, drafter=None)
        # Each number of rows lasts for three steps, which is just long enough to be recorded.
        for _ in scheduler.steps(Request([3, 4], 3 * row + 4) for row in range(count)):
            pass

    return _memory("Peak memory: 128 rows of a 30-layer toy that end one by one", run, 300)


def _short_answers() -> Row:
    model = _toy(**_CACHE_SHAPE)
    stops = range(model.config.vocab_size)
    run = partial(models.generate, model, [list(range(40))] * 32, max_new_tokens=1024, stop_token_ids=stops)
    work = "Peak memory: 32 prompts of 40 tokens with one-token answers and `max_new_tokens=1024`"
    return _memory(work, run, 160)


def _beams() -> Row:
    model = _toy(4096, **_CACHE_SHAPE)

    def run() -> None:
        cache = model.new_cache()
        model(torch.arange(10)[None], cache=cache)
        cache.select([0] * 4)

    return _memory("Peak memory: 10 tokens under `window=4096`, then `select` to 4 beams", run, 130)


def _many_prompts() -> Row:
    generate = partial(models.generate, _toy(), max_new_tokens=4, stop_token_ids=())
    many, few = best_times(*(partial(generate, [list(range(20))] * n) for n in (3000, 300)), rounds=5)
    return race("3,000 prompts of a toy, all at once", many, "300 prompts", few, 14, at_most=True)


def _long_chat() -> Row:
    tokenizer: Any = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        _toy(vocab_size=len(tokenizer)).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        flags = "--chat", "--window", "64", "--max-new-tokens", "16"
        device = torch.get_default_device().type
        engine = Engine(parse_arguments(["--model", folder, "--device", device, *flags]))
        engine.read_weights()

    def turns(count: int) -> list[float]:
        reply = partial(Conversation(engine, "").reply, _TURN, lambda text: None, lambda: False)
        return [seconds_of(reply) for _ in range(count)]

    # A turn cannot be repeated, so the late ones are those around turn 300.
    late, early = turns(302)[-5:], [turns(3)[-1] for _ in range(5)]
    work = "Chat turn 300 of a toy, with `--window 64`"
    return race(work, statistics.median(late), "turn 3", statistics.median(early), 3, at_most=True)
