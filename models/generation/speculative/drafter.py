"""Guesses for the scheduler to check, as many as pay. A guess never changes which token is chosen."""

import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from time import perf_counter_ns
from typing import Any

import torch

from layers._support import checks
from layers._support.torch_state import without_gradients
from models.decoder import CausalLM
from models.generation.sampler import NO_TOKEN, SamplingState
from models.generation.speculative.draft_length import Pace
from models.generation.speculative.proposers import DraftModel, Guess, Lookup, Text
from models.parallel import agree_on
from models.replay.replayer import MOST_TOKENS

LOOKUP = "lookup"
MOST_GUESSES = MOST_TOKENS - 1  # of a row in one round


def check_draft(draft: object, model: CausalLM) -> None:
    if isinstance(draft, str) and draft == LOOKUP:
        return
    if not isinstance(draft, CausalLM):
        given = repr(draft) if isinstance(draft, str) else checks.describe(draft)
        raise ValueError(f"draft must be a model from load(), or {LOOKUP!r}, got {given}")
    if draft.device.type == "meta":
        raise ValueError("the draft is on the meta device, and has no weights to guess with")
    if draft.process_group not in (None, model.process_group):
        raise ValueError("the draft is sharded, but not over the model's ranks; load it without device_mesh")
    own, needed = draft.config.vocab_size, model.config.vocab_size
    # Sister models pad one vocabulary to different multiples of 64, as Qwen2.5's 151,936 and 152,064.
    most = max(own, needed)
    if own != needed and (most % 64 or abs(own - needed) > most / 200):
        raise ValueError(f"the draft has another vocabulary: {own:,} tokens, and the model {needed:,}")


class Drafter:
    """A round is `guess`, `feeding` just before the model's step, and `take` for each turn's tokens.

    Every rank goes by the first one's guesses and by its clock, so that all take the same steps.
    """

    def __init__(self, model: CausalLM, guesser: DraftModel | Lookup) -> None:
        self._model, self._guesser = model, guesser
        self._pace = Pace(self._agreed([round(1e6 * guesser.relative_cost)])[0] / 1e6)
        self._texts: dict[int, Text] = {}
        self._leads: dict[int, int] = {}  # tokens that each row has won beyond the one that has won fewest
        self._in_step = 0  # guesses
        self._step: tuple[int, float] | None = None  # its tokens, and when it began
        self._fed = self._accepted = 0  # guesses

    def start(self, row: int, tokens: Iterable[int], history: SamplingState, expected: int) -> None:
        self._texts[row], self._leads = Text(array("i", tokens), history, expected), {}

    def guess(self, most: Mapping[int, int], stops: Collection[int], lockstep: bool) -> dict[int, list[int]]:
        """Up to `most` guesses for each row. Rows that stay `lockstep` gain only if all guess right.

        One that is not worth feeding is still judged, against the token that the model chooses.
        """
        for row in most:
            self._texts[row].guesses.clear()
        least = min(self._leads.get(row, 0) for row in most)
        self._leads = {row: self._leads.get(row, 0) - least for row in most}
        offers = sorted(self._offers(most, stops, lockstep), key=lambda offer: -offer[0])
        count = self._pace.worth_feeding([chance for chance, _ in offers]) if offers else 0
        self._in_step = count - count % len(most) if lockstep else count
        counts = Counter(row for _, row in offers[: self._in_step])
        return {row: self._texts[row].guessed()[: counts[row]] for row in most}

    def feeding(self, tokens: int) -> None:
        self._step, self._fed = (tokens, self._now()), self._fed + self._in_step

    def take(self, tokens: Mapping[int, int]) -> None:
        if self._step is None:
            self._pace.won(sum(map(self._worth, tokens)))
            self._accepted += len(tokens)
            if len(tokens) < len(self._leads):
                self._leads.update({row: self._leads[row] + 1 for row in tokens})
        else:
            self._pace.stepped(len(tokens), self._step[0], self._in_step, self._now() - self._step[1])
            self._step = None
        for row, token in tokens.items():
            text = self._texts[row]
            text.tokens.append(token)
            if text.guesses:
                guess = text.guesses.pop(0)
                self._pace.judged(guess.percent, guess.token == token)

    def pop_counts(self) -> tuple[int, int]:
        """How many guesses the model checked, and how many gave a token, since the last call."""
        counts, self._fed, self._accepted = (self._fed, self._accepted), 0, 0
        return counts

    def _offers(
        self, most: Mapping[int, int], stops: Collection[int], lockstep: bool
    ) -> list[tuple[float, int]]:
        """Makes guesses. For each: the chance that it yields a token, and its row."""
        pace, offers, rows = self._pace, list[tuple[float, int]](), len(most)
        alive = {row: self._worth(row) for row, own in most.items() if own > 0}
        for depth in range(1, MOST_GUESSES + 1):
            if len(alive) < (rows if lockstep else 1):
                break
            texts = {row: self._texts[row] for row in alive}
            unread, chance = self._guesser.unread(texts), pace.chance() ** (rows if lockstep else 1)
            if not offers:
                if not pace.opens(rows, unread, max(most.values()), chance):
                    break
            elif not pace.goes_on(rows + len(offers), len(alive), sum(alive.values()), chance):
                break
            chances = {}
            for (row, text), guess in zip(texts.items(), self._guesses(texts, unread), strict=True):
                if guess.token != NO_TOKEN and guess.token not in stops:
                    text.guesses.append(guess)
                    chances[row] = pace.chance(guess.percent)
            if lockstep:
                chances = dict.fromkeys(chances, math.prod(chances.values())) if len(chances) == rows else {}
            offers += [(alive[row] * own, row) for row, own in chances.items()]
            alive = {row: alive[row] * own for row, own in chances.items() if most[row] > depth}
        return offers

    def _worth(self, row: int) -> float:
        """Of one more token for it. A batch waits for its slowest row, so a lead gains little."""
        return 2 / (2 + self._leads[row])

    def _guesses(self, texts: Mapping[int, Text], unread: int) -> list[Guess]:
        start = self._now()
        guesses = self._agreed(without_gradients(self._guesser.guess, texts))
        self._pace.guessed(unread, self._now() - start)
        return [Guess(*own) for own in guesses]

    def _now(self) -> float:
        return self._agreed([perf_counter_ns()])[0] / 1e9

    def _agreed(self, integers: list[Any]) -> list[Any]:
        if self._model.process_group is None:
            return integers
        return agree_on(torch.tensor(integers), self._model).tolist()
