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


class Peer(NamedTuple):
    """Names one of llama.cpp's formats, with our targets against it."""

    name: str
    decode: float | None = None
    prefill: float | None = None
    size: float | None = None


PEERS = {
    "int8": [Peer("Q8_0", 1.25, 1.25, 1.1)],
    "int4": [Peer("Q4_0", 1.1, 1.25, 1.1), Peer("Q4_K_M")],
}
PROMPT, STEPS = 256, 16  # tokens


def rows() -> Iterator[Row]:
    if torch.get_default_device().type != "cpu" or not has_llama_cpp():
        return
    for code in PEERS:
        yield from _rows_for(code, reference_tokens(PROMPT))


def _rows_for(code: str, text: list[int]) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import LlamaCpp, quantized

    model, paths = models.load(MODEL, quantize=code), [quantized(MODEL, peer.name) for peer in PEERS[code]]
    size = sum(x.nbytes for x in model.parameters())
    flops = 2 * PROMPT * sum(x.numel() for x in model.model.layers.parameters())

    llamas = [LlamaCpp(path, context=2 * PROMPT) for path in paths]
    works = [partial(llama.feed, text[:PROMPT], 0) for llama in llamas]
    prefill, *prefills = best_times(partial(generate, model, [text[:PROMPT]], 1), *works, rounds=3)
    timers = [partial(seconds_of, partial(llama.decode, text[16], 16, STEPS)) for llama in llamas]
    decode, *decodes = best_of(decoder(model, text[:16], steps=STEPS), *timers, rounds=12)

    def row(what: str, form: str, ours: float, theirs: float, target: float | None, **more: Any) -> Row:
        shown = form.format(ours), f"{peer.name}: {form.format(theirs)}"
        return Row(f"1.7B in {code}: {what}", *shown, ours / theirs, target, **more)

    rate = "{:.1f} tokens/s"
    for i, peer in enumerate(PEERS[code]):
        moved = size * STEPS / decode
        yield row("decode", rate, STEPS / decode, STEPS / decodes[i], peer.decode, bytes_per_second=moved)
        rates = PROMPT / prefill, PROMPT / prefills[i]
        yield row(f"prefill {PROMPT} tokens", rate, *rates, peer.prefill, flops_per_second=flops / prefill)
        yield row(
            "size", "{:,.0f} MiB", size / 2**20, paths[i].stat().st_size / 2**20, peer.size, at_most=True
        )
