"""Measures the perplexity of the default model far past its context, over Python's reference text."""

import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

import models
from benchmarks.measure import Row
from models.cli.arguments import DEFAULT_MODEL

SPAN = 2048  # tokens per figure


def reference_tokens(count: int) -> list[int]:
    text = "\n\n".join(topics[name] for name in sorted(topics))
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode(text)[:count]


def curve(spans: int, **options: Any) -> list[float]:
    """Return the perplexity of each consecutive span of tokens, prefilled into one cache."""
    model = models.load(DEFAULT_MODEL, device=torch.get_default_device(), **options)
    tokens, cache = torch.tensor(reference_tokens(spans * SPAN + 1)), model.new_cache()
    losses: list[Tensor] = []
    for inputs, targets in zip(tokens[:-1].split(512), tokens[1:].split(512), strict=True):
        losses.append(F.cross_entropy(model(inputs[None], cache=cache)[0].float(), targets, reduction="none"))
    return [math.exp(span.mean()) for span in torch.cat(losses).split(SPAN)]


def rows() -> Iterator[Row]:
    ours, plain = curve(6, window=512, keep_first=4)[-1], curve(6, window=512)[-1]
    work = "Default model: perplexity at tokens 10,240 to 12,287, window 512 and 4 kept"
    yield Row(work, f"{ours:.2f}", f"the window alone: {plain:.2f}", ours / plain, 0.61, at_most=True)
