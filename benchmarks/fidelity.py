"""Compares how far 8 and 4 bits move the 1.7B model's predictions, here and in llama.cpp."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import models
from benchmarks.drafting import MODEL
from benchmarks.generation import has_llama_cpp
from benchmarks.measure import Row
from benchmarks.perplexity import reference_tokens

PEERS = {"int8": {"Q8_0": 0.9}, "int4": {"Q4_0": 0.9, "Q4_K_M": None}}  # with our targets against them


def rows() -> Iterator[Row]:
    if torch.get_default_device().type != "cpu" or not has_llama_cpp():
        return
    from benchmarks.llama_cpp_peer import all_logits, quantized

    text = reference_tokens(512)
    truth = models.load(MODEL)(torch.tensor([text]))[0]
    for code, peers in PEERS.items():
        ours = _divergence(models.load(MODEL, quantize=code)(torch.tensor([text]))[0], truth)
        for peer, target in peers.items():
            theirs = _divergence(all_logits(quantized(MODEL, peer), text), truth)
            shown = f"{ours:.3g}", f"{peer}: {theirs:.3g}"
            yield Row(f"1.7B in {code}: KL from float32", *shown, ours / theirs, target, at_most=True)


def _divergence(logits: Tensor, truth: Tensor) -> float:
    """Return the mean Kullback-Leibler divergence of a token's distribution from the true one."""
    return float(
        F.kl_div(logits.log_softmax(-1), truth.log_softmax(-1), log_target=True, reduction="batchmean")
    )
