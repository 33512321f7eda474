"""Proposes draft tokens, from a small model or by prompt lookup in the text itself."""

import operator
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import torch
import torch.nn.functional as F

from models.generation.model_runner import ModelRunner
from models.generation.sampler import NO_TOKEN, Sampler, SamplingState

_SEARCHED = 2**15  # the latest tokens of a text
_MATCHES = (1, 2, 4, 8, 16)  # in tokens


class DraftToken(NamedTuple):
    token: int  # or NO_TOKEN
    percent: int  # the proposer's confidence


@dataclass
class RowText:
    """Holds one row's tokens, and the draft tokens that follow them."""

    tokens: "array[int]"
    sampling: SamplingState
    expected: int  # a length worth making room for
    draft: list[DraftToken] = field(default_factory=list)
    compared: int = 0  # how many of the tokens a draft's cache is known to hold

    def draft_ids(self) -> list[int]:
        return [each.token for each in self.draft]

    def since(self, start: int) -> "array[int]":
        """Return the tokens from position `start` on, with the draft tokens."""
        return self.tokens[start:] + array("i", self.draft_ids()[max(0, start - len(self.tokens)) :])


def shared_length(first: Iterable[int], second: Iterable[int]) -> int:
    """Return the length of the common prefix."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


class Lookup:
    """Finds the longest suffix of a text earlier in it, and proposes what followed it the last time."""

    relative_cost = 0.001

    def propose(self, texts: Mapping[int, RowText]) -> list[DraftToken]:
        return [_look_up(text.since(-_SEARCHED)) for text in texts.values()]


def _look_up(tokens: "array[int]") -> DraftToken:
    data, size, proposal = tokens.tobytes(), tokens.itemsize, DraftToken(NO_TOKEN, 0)
    end = len(data) - size
    for count in _MATCHES:
        ending = data[-count * size :]
        while (found := data.rfind(ending, 0, end)) > 0 and found % size:  # it straddles two tokens
            end = found + len(ending) - 1
        if found < 0:
            break
        end = found + len(ending)
        proposal = DraftToken(tokens[end // size], 100 * count // (count + 3))
    return proposal


class DraftModel:
    """Proposes with a small model, whose cache catches up with a text only when asked, from their prefix on.

    `relative_cost` estimates the time of its step, as a share of a step of the target model.
    """

    def __init__(self, runner: ModelRunner, sampler: Sampler, vocab_size: int, relative_cost: float) -> None:
        self._runner, self._sampler, self._vocab_size = runner, sampler, vocab_size
        self.relative_cost = relative_cost
        self._held = [array("i") for _ in range(runner.rows)]  # by each row of the cache
        self._peaks = [0] * len(self._held)

    def propose(self, texts: Mapping[int, RowText]) -> list[DraftToken]:
        runner = self._runner
        kept = {row: self._usable(row, text) for row, text in texts.items()}
        runner.truncate({row: count for row, count in kept.items() if count < len(self._held[row])})
        parts = {row: self._lacking(row, text, kept[row]) for row, text in texts.items()}
        logits = (runner.decode if sum(map(len, parts.values())) == len(parts) else runner.prefill)(parts)
        if lacking := self._vocab_size - logits.shape[1]:  # negative if the draft has the longer padding
            logits = F.pad(logits, (0, lacking), value=-torch.inf)
        states, ahead = zip(*((text.sampling, text.draft_ids()) for text in texts.values()), strict=True)
        tokens = self._sampler.choose(logits, states, ahead).to(logits.device)
        chances = logits.float().softmax(dim=1).gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        return list(map(DraftToken, tokens.tolist(), (100 * chances).nan_to_num().int().tolist()))

    def _usable(self, row: int, text: RowText) -> int:
        """Count the cached tokens that a row can keep. The text's last one must run, for its logits."""
        rollback, shared = self._runner.rollback(), text.compared
        if unknown := self._held[row][shared:]:
            shared += shared_length(unknown, text.since(shared)[:-1])
        text.compared = min(shared, len(text.tokens))
        return 0 if rollback is not None and shared < self._peaks[row] - rollback else shared

    def _lacking(self, row: int, text: RowText, kept: int) -> Sequence[int]:
        """Return the tokens that follow the row's first `kept`, and count them as cached."""
        held = self._held[row]
        held[kept:] = new = text.since(kept)
        self._peaks[row] = max(self._peaks[row] if kept else 0, len(held))
        self._runner.expect(row, text.expected)
        last = self._runner.model.config.vocab_size - 1
        return array("i", (min(token, last) for token in new))
