"""Times speculative against plain decoding, on a model whose steps are bound by reading its weights."""

import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from transformers import AutoTokenizer

import models
from benchmarks.measure import Row
from models.cli.arguments import DEFAULT_MODEL
from models.decoder import CausalLM

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEW_TOKENS = 80
PROSE = (
    "Explain why a twisted rope is stronger than a bundle of loose fibres.",
    "Why is the sky blue? Explain in detail.",
    "Write a short story about a lighthouse keeper.",
)
CODE = "Write a Python function that merges two sorted lists, with a docstring and an example."
EDIT = '''Add type hints to this function, and change nothing else:

def summarize(path, limit):
    """Counts the words of a file, and gives the most frequent ones."""
    counts = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            for word in line.lower().split():
                counts[word] = counts.get(word, 0) + 1
    ranked = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    return ranked[:limit]
'''


def rows() -> Iterator[Row]:
    device, tokenizer = torch.get_default_device(), AutoTokenizer.from_pretrained(MODEL)
    model, small, poor = (models.load(name, device=device) for name in (MODEL, DEFAULT_MODEL, DEFAULT_MODEL))
    head = poor.lm_head.weight
    poor.lm_head.weight = torch.nn.Parameter(head.roll(1, dims=0), False)  # sure of itself, and wrong
    for each in (model, small, poor):
        models.generate(each, [[1]], max_new_tokens=1)  # reads the weights from the disk

    def race(text: str, *drafts: Any) -> list[float]:
        chat: Any = [{"role": "user", "content": text}]
        prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        return _seconds_a_token(model, prompt, [None, *drafts])

    plain, drafted, useless = race(PROSE[0], small, poor)
    prose = zip((plain, drafted), *(race(text, small) for text in PROSE[1:]), strict=True)
    yield _row("three prose answers, drafted by the 135M", list(map(fmean, prose)), 2)
    yield _row("code, drafted by the 135M", race(CODE, small), 2)
    yield _row("an edit of a function, by lookup", race(EDIT, "lookup"), None)
    yield _row("prose, with a useless draft", [plain, useless], 0.9)


def _row(work: str, seconds: list[float], target: float | None) -> Row:
    plain, ours = seconds
    rates = f"{1 / ours:.1f} tokens/s", f"plain: {1 / plain:.1f} tokens/s"
    return Row(f"1.7B decode: {work}", *rates, plain / ours, target)


def _seconds_a_token(model: CausalLM, prompt: list[int], drafts: list[Any]) -> list[float]:
    """Time from the first token on, so a draft's prefill counts. The streams alternate at each token."""
    streams = [models.stream(model, [prompt], max_new_tokens=NEW_TOKENS, draft=draft) for draft in drafts]
    steps, count, seconds = [next(stream) for stream in streams], 0, [0.0] * len(streams)
    while steps[0].finish_reason is None:
        for number, stream in enumerate(streams):
            start = time.perf_counter()
            steps[number] = next(stream)
            seconds[number] += time.perf_counter() - start
        count += 1
        if len(set(steps)) > 1:
            if model.device.type == "cpu":
                raise AssertionError(f"a drafted answer departs from the plain one at token {count + 1}")
            break  # in 16 bits, rounding may change a token
    return [own / count for own in seconds]
