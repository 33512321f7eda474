"""Times the default model against transformers and, if it is installed, llama.cpp."""

import importlib.util
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import models
from benchmarks.measure import Row, best_of, best_times, peak_bytes, seconds_of
from benchmarks.perplexity import reference_tokens
from benchmarks.targets import by_width
from models.cache import DecoderCache
from models.cli.arguments import DEFAULT_MODEL
from models.decoder import CausalLM

STEPS = 64


def _rate(
    work: str, tokens: int, ours: float, peer: str, theirs: float, target: float | None, **rates: Any
) -> Row:
    return Row(
        f"Default model: {work}",
        f"{tokens / ours:.0f} tokens/s",
        f"{peer}: {tokens / theirs:.0f} tokens/s",
        theirs / ours,
        target,
        **rates,
    )


def generate(
    model: CausalLM, prompts: list[list[int]], count: int, cache: DecoderCache | None = None
) -> list[list[int]]:
    return models.generate(model, prompts, max_new_tokens=count, stop_token_ids=(), cache=cache)


def decoder(
    model: CausalLM, prompt: list[int], batch: int = 1, dtype: torch.dtype | None = None, steps: int = STEPS
) -> Any:
    """Build work that decodes `steps` tokens after `prompt`, which is prefilled only once."""
    cache = model.new_cache(dtype=dtype)
    first = generate(model, [prompt] * batch, 1, cache)

    def timer() -> float:
        cache.rewind(cache.length - len(prompt))
        return seconds_of(lambda: generate(model, first, steps, cache))

    return timer


def has_llama_cpp() -> bool:
    found = importlib.util.find_spec("llama_cpp") is not None
    if not found:
        print("llama-cpp-python is not installed, so its rows are left out", file=sys.stderr)
    return found


def rows() -> Iterator[Row]:
    device, text = torch.get_default_device(), reference_tokens(4096)
    model, prompt = models.load(DEFAULT_MODEL, device=device), text[:16]
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def transformers_generate(peer: Any) -> list[int]:
        tokens = peer.generate(
            torch.tensor([prompt]), max_new_tokens=STEPS, do_sample=False, eos_token_id=None
        )
        return tokens[0, len(prompt) :].tolist()

    peers = [
        AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype) for dtype in ("auto", torch.float32)
    ]
    if device.type == "cpu" and generate(model, [prompt], STEPS) != [transformers_generate(peers[1])]:
        raise AssertionError("greedy tokens differ from those of transformers in float32")
    ours, theirs = best_times(
        lambda: generate(model, [prompt], STEPS), lambda: transformers_generate(peers[0]), rounds=3
    )
    yield _rate(
        "generate 64 tokens",
        STEPS,
        ours,
        "transformers, default dtype",
        theirs,
        1.5,
        bytes_per_second=weights * STEPS / ours,
    )
    peers.clear()

    batched, single = best_of(decoder(model, prompt, 8), decoder(model, prompt), rounds=3)
    yield _rate(
        "decode 8 prompts together",
        STEPS,
        batched / 8,
        "ours, one prompt",
        single,
        3,
        bytes_per_second=weights * STEPS / batched,
    )
    if device.type == "cpu":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            yield pool.apply(_memory, [text])
        yield from (_on_a_busy_machine(model, prompt, others) for others in (1, 6))
        if has_llama_cpp():
            with tempfile.TemporaryDirectory() as folder:
                yield from _against_llama_cpp(model, text, weights, Path(folder) / "model.gguf")


def _on_a_busy_machine(model: CausalLM, prompt: list[int], others: int) -> Row:
    decode, threads = decoder(model, prompt), torch.get_num_threads()

    def with_threads(count: int) -> float:
        torch.set_num_threads(count)
        return decode()

    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(others)]
    try:
        alone, ours = best_of(partial(with_threads, 1), partial(with_threads, threads), rounds=2)
    finally:
        for process in busy:
            process.kill()
            process.wait()
    work = f"decode beside {others} busy process{'es' if others > 1 else ''}"
    return _rate(work, STEPS, ours, "ours on one thread", alone, 0.85)


def _memory(text: list[int]) -> Row:
    """Measure in a new process, which has done nothing but import."""
    logging.disable_progress_bar()
    load, needed = models.load, []

    def run() -> None:
        model = load(DEFAULT_MODEL)
        cache = model.new_cache()
        generate(model, [text], STEPS, cache)
        used = cache.manager.nbytes_for(cache.length)
        needed.append(used + sum(parameter.nbytes for parameter in model.parameters()))

    peak = peak_bytes(run)
    peer = f"weights and cache: {needed[0] / 2**20:.0f} MiB"
    return Row(
        "Default model: peak memory at 4,160 tokens",
        f"{peak / 2**20:.0f} MiB",
        peer,
        peak / needed[0],
        1.2,
        at_most=True,
    )


def _against_llama_cpp(model: CausalLM, text: list[int], weights: int, path: Path) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import LlamaCpp, write_gguf

    write_gguf(model, path)
    peers = [LlamaCpp(path, 4352, flash_attention) for flash_attention in (False, True)]  # the faster counts
    expected = model(torch.tensor([text[:512]]), logits_to_keep=1)[0, 0]
    for peer in peers:  # it rounds activations and its cache to float16
        torch.testing.assert_close(
            peer.feed(text[:512], 0), expected, rtol=0, atol=0.02 * expected.abs().max().item()
        )

    def prefill(precision: str) -> None:
        torch.set_float32_matmul_precision(precision)
        generate(model, [text[:512]], 1)
        torch.set_float32_matmul_precision("highest")

    exact, high, *theirs = best_times(
        partial(prefill, "highest"),
        partial(prefill, "high"),
        *(partial(peer.feed, text[:512], 0) for peer in peers),
        rounds=4,
    )
    flops = 2 * 512 * sum(parameter.numel() for parameter in model.model.layers.parameters())
    work, fastest = "prefill 512 tokens", ("llama.cpp F16", min(theirs))
    yield _rate(work, 512, exact, *fastest, 1.25, flops_per_second=flops / exact)
    yield _rate(f'{work} at precision "high"', 512, high, *fastest, by_width(2, 1.5))

    config = model.config
    token_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    for length, target in ((16, 1), (4096, 1.5)):
        firsts = [int(peer.feed(text[:length], 0).argmax()) for peer in peers]
        timers = [
            partial(seconds_of, partial(peer.decode, first, length, STEPS))
            for peer, first in zip(peers, firsts, strict=True)
        ]
        dtypes = [torch.float32] if length == 16 else [torch.float32, torch.float16]
        decoders = [decoder(model, text[:length], dtype=dtype) for dtype in dtypes]
        times = best_of(*decoders, *timers, rounds=6 if length == 16 else 3)
        for dtype, ours in zip(dtypes, times, strict=False):
            narrow = dtype == torch.float16
            yield _rate(
                f"decode after {length:,} tokens{', float16 cache' if narrow else ''}",
                STEPS,
                ours,
                "llama.cpp F16",
                min(times[len(dtypes) :]),
                2 if narrow else target,
                bytes_per_second=(weights + length * token_values * dtype.itemsize) * STEPS / ours,
            )
