"""The 1.7B model in 8 and 4 bits against llama.cpp's, in speed, size and fidelity."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import models
from benchmarks.drafting import MODEL
from benchmarks.generation import decoder, generate, has_llama_cpp
from benchmarks.measure import Row, best_of, best_times, seconds_of
from benchmarks.perplexity import reference_tokens

# Each peer, with its targets for decode and prefill. One without them is only shown.
PEERS = {"int8": {"Q8_0": (1.25, 1.25)}, "int4": {"Q4_0": (1.1, 1.25), "Q4_K_M": None}}
PROMPT, STEPS, COMPARED = 256, 16, 512  # tokens


def rows() -> Iterator[Row]:
    if torch.get_default_device().type != "cpu" or not has_llama_cpp():
        return
    from benchmarks.llama_cpp_peer import write_gguf

    text, plain = reference_tokens(COMPARED), models.load(MODEL)
    truth = plain(torch.tensor([text]))[0]
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(plain, whole := Path(folder) / "F16.gguf")
        for code in PEERS:
            yield from _rows_for(code, whole, text, truth)


def _divergence(logits: Tensor, truth: Tensor) -> float:
    """The mean Kullback-Leibler divergence of a token's distribution from the true one."""
    return float(
        F.kl_div(logits.log_softmax(-1), truth.log_softmax(-1), log_target=True, reduction="batchmean")
    )


def _rows_for(code: str, whole: Path, text: list[int], truth: Tensor) -> Iterator[Row]:
    from benchmarks.llama_cpp_peer import LlamaCpp, all_logits, quantized

    model, paths = models.load(MODEL, quantize=code), [quantized(whole, name) for name in PEERS[code]]
    size, divergence = (
        sum(x.nbytes for x in model.parameters()),
        _divergence(model(torch.tensor([text]))[0], truth),
    )
    peers = [LlamaCpp(path, context=COMPARED) for path in paths]
    prefills = best_times(
        partial(generate, model, [text[:PROMPT]], 1),
        *(partial(peer.feed, text[:PROMPT], 0) for peer in peers),
        rounds=3,
    )
    theirs = [partial(seconds_of, partial(peer.decode, text[16], 16, STEPS)) for peer in peers]
    decodes = best_of(decoder(model, text[:16], steps=STEPS), *theirs, rounds=9)
    flops = 2 * PROMPT * sum(x.numel() for x in model.model.layers.parameters())

    for i, ((name, targets), path) in enumerate(zip(PEERS[code].items(), paths, strict=True), start=1):
        work, ceiling = f"1.7B in {code}", 1 if targets else None
        for what, tokens, times, target, rate in (
            ("decode", STEPS, decodes, 0, {"bytes_per_second": size * STEPS / decodes[0]}),
            (f"prefill {PROMPT} tokens", PROMPT, prefills, 1, {"flops_per_second": flops / prefills[0]}),
        ):
            ours, peer = f"{tokens / times[0]:.1f} tokens/s", f"{name}: {tokens / times[i]:.1f} tokens/s"
            yield Row(
                f"{work}: {what}", ours, peer, times[i] / times[0], targets and targets[target], False, **rate
            )
        other = _divergence(all_logits(path, text), truth)
        yield Row(
            f"{work}: KL from float32",
            f"{divergence:.2g}",
            f"{name}: {other:.2g}",
            divergence / other,
            ceiling,
            True,
        )
        other = path.stat().st_size
        yield Row(
            f"{work}: size",
            f"{size / 2**20:,.0f} MiB",
            f"{name}: {other / 2**20:,.0f} MiB",
            size / other,
            ceiling and 1.1,
            True,
        )
