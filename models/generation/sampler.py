"""Chooses each row's next token from its logits."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from layers._support import checks

NO_TOKEN = -1  # for a row whose logits overflowed


class SamplingState(NamedTuple):
    """Holds a row's own tokens and random stream, so that it samples as it would alone."""

    seen: set[int]
    generator: torch.Generator | None
    noise: list[Tensor]  # for its next tokens, if a draft has drawn it ahead


class Sampler:
    """Samples as `torch.multinomial` does: the token with the highest probability over exponential noise.

    A draft samples with the noise that the model will use at that position. So the two tend to agree, and
    the model's tokens are those that it would have sampled anyway, whatever was proposed.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> None:
        self._greedy = checks.positive("temperature", temperature, or_zero=True) == 0
        self._processors = LogitsProcessorList()
        self._penalizes = repetition_penalty is not None
        if repetition_penalty is not None:
            self._processors.append(
                RepetitionPenaltyLogitsProcessor(checks.positive("repetition_penalty", repetition_penalty))
            )
        # The filters never remove the best token, so greedy decoding honours them by doing nothing.
        filters: list[object] = []
        if top_k is not None:
            filters.append(TopKLogitsWarper(checks.integer("top_k", top_k)))
        if top_p is not None:
            filters.append(TopPLogitsWarper(_probability("top_p", top_p)))
        if min_p is not None:
            filters.append(MinPLogitsWarper(_probability("min_p", min_p, or_zero=True)))
        if not self._greedy:  # a lower temperature would overflow the scores, and is as good as greedy
            self._processors += [TemperatureLogitsWarper(max(float(temperature), 1e-30)), *filters]

    def start(self, tokens: Iterable[int], seed: int | None, own_stream: bool) -> SamplingState:
        """Build a row's state. With `own_stream` and no seed, it draws just one from the global generator."""
        seen = set(tokens if self._penalizes else ())
        if seed is None and own_stream and not self._greedy:
            seed = int(torch.randint(2**62, (), device="cpu"))
        return SamplingState(seen, None if seed is None else torch.Generator().manual_seed(seed), [])

    def choose(
        self, logits: Tensor, states: Sequence[SamplingState], ahead: Sequence[Sequence[int]] | None = None
    ) -> Tensor:
        """Choose `[B]` tokens from `[B, vocab]` logits, with no wait for a device when greedy.

        A draft model passes each row's draft tokens so far as `ahead`, and leaves the noise for the model.
        """
        if self._processors:
            rows = zip(states, logits.cpu().float().split(1), ahead or repeat(None), strict=False)
            return torch.tensor([self._choose_for(*row) for row in rows], device="cpu")
        best, tokens = logits.max(dim=-1)
        return tokens.where(best > -torch.inf, NO_TOKEN)  # which NaN is not

    def _choose_for(self, sampling: SamplingState, scores: Tensor, ahead: Sequence[int] | None) -> int:
        # An infinity may be a hook's way to force a token, but it cannot be sampled from.
        if not (scores.max() > -torch.inf if self._greedy else scores.max().isfinite()):
            return NO_TOKEN
        seen = [*sampling.seen, *(ahead or ())] if self._penalizes else []
        scores = self._processors(torch.tensor([seen], dtype=torch.long, device="cpu"), scores)  # type: ignore[arg-type]
        if self._greedy:
            return int(scores.argmax())
        noise = sampling.noise
        while len(noise) <= len(ahead or ()):
            noise.append(torch.empty_like(scores).exponential_(generator=sampling.generator))
        return int((scores.softmax(dim=-1) / (noise.pop(0) if ahead is None else noise[len(ahead)])).argmax())


def _probability(name: str, value: float, *, or_zero: bool = False) -> float:
    if checks.positive(name, value, or_zero=or_zero) > 1:
        raise ValueError(f"{name} must be at most 1, got {value}")
    return float(value)
