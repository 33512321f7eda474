"""Chooses each row's next token from its logits."""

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


class Sampler:
    """Each row has its own history and random stream, so it chooses as it would if run alone."""

    def __init__(
        self,
        prompts: list[list[int]],
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        repetition_penalty: float | None,
        seed: int | None,
    ) -> None:
        self._greedy = checks.positive("temperature", temperature, or_zero=True) == 0
        self._processors = LogitsProcessorList()
        self._seen = None
        if repetition_penalty is not None:
            self._processors.append(
                RepetitionPenaltyLogitsProcessor(checks.positive("repetition_penalty", repetition_penalty))
            )
            self._seen = [set(prompt) for prompt in prompts]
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
        seed = None if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)
        self._generators = [None if seed is None else torch.Generator().manual_seed(seed) for _ in prompts]

    def choose(self, logits: Tensor) -> Tensor:
        """`[B, vocab]` to `[B]`."""
        if not self._processors:
            return logits.max(dim=-1).indices
        return torch.cat(
            [self._choose_for(row, scores) for row, scores in enumerate(logits.cpu().float().split(1))]
        )

    def record(self, tokens: list[int]) -> None:
        for seen, token in zip(self._seen or (), tokens, strict=False):
            seen.add(token)

    def _choose_for(self, row: int, scores: Tensor) -> Tensor:
        history = torch.tensor([list(self._seen[row]) if self._seen else []], dtype=torch.long, device="cpu")
        scores = self._processors(history, scores)  # type: ignore[arg-type]
        if self._greedy:
            return scores.argmax(dim=-1)
        return torch.multinomial(scores.softmax(dim=-1), 1, generator=self._generators[row])[0]
