"""Decoding with guesses against plain decoding, on a model whose steps are bound by reading its weights."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoTokenizer

import models
from benchmarks.measure import Row
from models.cli.arguments import DEFAULT_MODEL
from models.decoder import CausalLM

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEW_TOKENS = 128
PROSE = "Explain why a twisted rope is stronger than a bundle of loose fibres."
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

    for text, drafts in (
        (PROSE, [("prose, drafted by the 135M", small, 2.0), ("prose, with a useless draft", poor, 0.9)]),
        (CODE, [("code, drafted by the 135M", small, 2.0)]),
        (EDIT, [("an edit of a function, by lookup", "lookup", None)]),
    ):
        chat: Any = [{"role": "user", "content": text}]
        prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        plain, *others = _rates(model, prompt, [None, *(draft for _, draft, _ in drafts)])
        for (work, _, target), rate in zip(drafts, others, strict=True):
            yield Row(
                f"1.7B decode: {work}", f"{rate:.1f} tokens/s", f"plain: {plain:.1f}", rate / plain, target
            )


def _rates(model: CausalLM, prompt: list[int], drafts: list[Any]) -> list[float]:
    """After the first token, so a draft's reading of the prompt counts. The runs take turns at each token."""
    runs = [models.stream(model, [prompt], max_new_tokens=NEW_TOKENS, draft=draft) for draft in drafts]
    steps, count, seconds = [next(run) for run in runs], 0, [0.0] * len(runs)
    while not any(step.finish_reason for step in steps):
        for number, run in enumerate(runs):
            start = time.perf_counter()
            steps[number] = next(run)
            seconds[number] += time.perf_counter() - start
        count += 1
        if model.device.type == "cpu" and len(set(steps)) > 1:
            raise AssertionError(f"a drafted answer departs from the plain one at token {count + 1}")
    return [count / own for own in seconds]
