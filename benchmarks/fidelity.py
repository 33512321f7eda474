"""Compares how far 8 and 4 bits move the 1.7B model's predictions, here and in llama.cpp."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer

import models
from benchmarks.drafting import MODEL
from benchmarks.generation import has_llama_cpp
from benchmarks.measure import Row
from benchmarks.passages import passages

# Each peer has our target against it.
PEERS: dict[str, dict[str, float | None]] = {"int8": {"Q8_0": 0.9}, "int4": {"Q4_0": 0.9, "Q4_K_M": None}}
LENGTH = 352  # tokens of each passage


def rows() -> Iterator[Row]:
    if torch.get_default_device().type != "cpu" or not has_llama_cpp():
        return
    from benchmarks.llama_cpp_peer import all_logits, quantized

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = passages(tokenizer)
    tokens = torch.tensor([tokenizer.encode(text)[:LENGTH] for own in texts.values() for text in own])
    truth = [logits.log_softmax(dim=-1) for logits in _logits(tokens, None)]
    whole = f"all {tokens.numel():,} tokens"

    def by_kind(all_logits: Iterable[Tensor]) -> dict[str, float]:
        each = torch.stack([_divergence(*pair) for pair in zip(all_logits, truth, strict=True)])
        means = each.view(len(texts), -1).mean(dim=1).tolist()
        # At the first position the model cancels activations of 25,000, and any rounding can upset that.
        later = {"all but each passage's first token": float(each[:, 1:].mean())}
        return {whole: float(each.mean()), **later, **dict(zip(texts, means, strict=True))}

    for code, peers in PEERS.items():
        ours = by_kind(_logits(tokens, code))
        for peer, target in peers.items():
            for kind, theirs in by_kind(all_logits(quantized(MODEL, peer), tokens)).items():
                work, shown = f"1.7B in {code}: KL on {kind}", (f"{ours[kind]:.3g}", f"{peer}: {theirs:.3g}")
                yield Row(work, *shown, ours[kind] / theirs, target if kind == whole else None, at_most=True)


def _logits(tokens: Tensor, code: str | None) -> Iterator[Tensor]:
    model = models.load(MODEL, quantize=code)
    return (model(passage[None])[0] for passage in tokens)


def _divergence(logits: Tensor, truth: Tensor) -> Tensor:
    """Return each token's Kullback-Leibler divergence from `truth`, which holds log-probabilities."""
    return F.kl_div(logits.log_softmax(dim=-1), truth, log_target=True, reduction="none").sum(dim=-1)
