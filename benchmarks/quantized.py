"""Compares the 1.7B model in 8 and 4 bits against llama.cpp's, in speed and size."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import models
from benchmarks.drafting import MODEL
from benchmarks.generation import decoder, generate, has_llama_cpp
from benchmarks.measure import Row, best_of, best_times, seconds_of
from benchmarks.perplexity import reference_tokens
from benchmarks.targets import by_width


class Peer(NamedTuple):
    """Names one of llama.cpp's formats, with our targets against it. Speeds are for AVX-512 and AVX2."""

    name: str
    decode: tuple[float | None, float | None] = (None, None)
    prefill: tuple[float | None, float | None] = (None, None)
    size: float | None = None


PEERS = {
    "int8": [Peer("Q8_0", (1.5, 1.25), (2.3, 1.9), 1.1)],
    "int4": [Peer("Q4_0", (1.5, 1.2), (1.8, 2), 1.1), Peer("Q4_K_M")],
}
PROMPT, STEPS = 256, 16  # tokens
BATCH = 8


def rows() -> Iterator[Row]:
    if torch.get_default_device().type != "cpu" or not has_llama_cpp():
        return
    for code in PEERS:
        yield from _rows_for(code, reference_tokens(PROMPT))


def _rows_for(code: str, text: list[int]) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import LlamaCpp, quantized

    model, paths = models.load(MODEL, quantize=code), [quantized(MODEL, peer.name) for peer in PEERS[code]]
    size = sum(x.nbytes for x in model.parameters())

    llamas = [LlamaCpp(path, context=2 * PROMPT) for path in paths]
    works = [partial(llama.feed, text[:PROMPT], 0) for llama in llamas]
    prefill, *prefills = best_times(partial(generate, model, [text[:PROMPT]], 1), *works, rounds=2)
    timers = [partial(seconds_of, partial(llama.decode, text[16], 16, STEPS)) for llama in llamas]
    decoders = [decoder(model, text[:16], batch, steps=STEPS) for batch in (1, BATCH)]
    decode, batched, *decodes = best_of(*decoders, *timers, rounds=6)

    def row(what: str, form: str, ours: float, theirs: float, target: float | None, **more: Any) -> Row:
        shown = form.format(ours), f"{peer.name}: {form.format(theirs)}"
        return Row(f"1.7B in {code}: {what}", *shown, ours / theirs, target, **more)

    rate = "{:.1f} tokens/s"
    for i, peer in enumerate(PEERS[code]):
        moved = size * STEPS / decode
        yield row(
            "decode", rate, STEPS / decode, STEPS / decodes[i], by_width(*peer.decode), bytes_per_second=moved
        )
        rates = PROMPT / prefill, PROMPT / prefills[i]
        yield row(f"prefill {PROMPT} tokens", rate, *rates, by_width(*peer.prefill))
        yield row(
            "size", "{:,.0f} MiB", size / 2**20, paths[i].stat().st_size / 2**20, peer.size, at_most=True
        )
    together, alone = BATCH * STEPS / batched, STEPS / decode
    shown = rate.format(together), f"ours, one prompt: {rate.format(alone)}"
    target = by_width(3.5, 2.5) if code == "int4" else None
    yield Row(f"1.7B in {code}: decode {BATCH} prompts together", *shown, together / alone, target)
