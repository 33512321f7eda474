"""Chooses each row's next token from its logits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from layers import checks

NO_TOKEN = -1  # for a row whose logits overflowed


class History(NamedTuple):
    """A row's own tokens and random stream, so that it chooses as it would if run alone."""

    seen: set[int]
    generator: torch.Generator | None


class Sampler:
    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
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
            if checks.positive("top_p", top_p) > 1:
                raise ValueError(f"top_p must be at most 1, got {top_p}")
            filters.append(TopPLogitsWarper(float(top_p)))
        if not self._greedy:  # a lower temperature would overflow the scores, and is as good as greedy
            self._processors += [TemperatureLogitsWarper(max(float(temperature), 1e-30)), *filters]
        self._seed = None if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)

    def start(self, tokens: Iterable[int]) -> History:
        seen = set(tokens if self._penalizes else ())
        return History(seen, None if self._seed is None else torch.Generator().manual_seed(self._seed))

    def choose(self, logits: Tensor, histories: Sequence[History]) -> Tensor:
        """`[B, vocab]` to `[B]`, with no wait for a device when greedy."""
        if self._processors:
            rows = zip(histories, logits.cpu().float().split(1), strict=True)
            return torch.tensor([self._choose_for(*row) for row in rows], device="cpu")
        best, tokens = logits.max(dim=-1)
        return tokens.where(~best.isnan(), NO_TOKEN)

    def _choose_for(self, history: History, scores: Tensor) -> int:
        # An infinity may be a hook's way to force a token, but it cannot be sampled from.
        if scores.max().isnan() or not (self._greedy or scores.max().isfinite()):
            return NO_TOKEN
        seen = torch.tensor([list(history.seen) if self._penalizes else []], dtype=torch.long, device="cpu")
        scores = self._processors(seen, scores)  # type: ignore[arg-type]
        if self._greedy:
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(dim=-1), 1, generator=history.generator))
