"""Proposes draft tokens for the scheduler to verify. A draft token never changes which token is chosen."""

import math
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from layers._support import checks
from layers._support.torch_state import without_gradients
from layers.backends.cpu.linear import FEW_ROWS, may_round_floats
from layers.quantization.tensor import QuantizedTensor
from models.decoder import CausalLM
from models.generation.sampler import NO_TOKEN, SamplingState
from models.generation.speculative.draft_length import DraftLength
from models.generation.speculative.proposers import DraftModel, DraftToken, Lookup, RowText
from models.parallel import agree_on
from models.replay.replayer import MOST_TOKENS

LOOKUP = "lookup"
MAX_DRAFT_TOKENS = MOST_TOKENS - 1  # of a row in one verify step


def check_draft(draft: object, model: CausalLM) -> None:
    if isinstance(draft, str) and draft == LOOKUP:
        return
    if not isinstance(draft, CausalLM):
        given = repr(draft) if isinstance(draft, str) else checks.describe(draft)
        raise ValueError(f"draft must be a model from load(), or {LOOKUP!r}, got {given}")
    if draft.device.type == "meta":
        raise ValueError("the draft is on the meta device, and has no weights to propose with")
    if draft.process_group not in (None, model.process_group):
        raise ValueError("the draft is sharded, but not over the model's ranks; load it without device_mesh")
    own, needed = draft.config.vocab_size, model.config.vocab_size
    # Sister models pad one vocabulary to different multiples of 64, as Qwen2.5's 151,936 and 152,064.
    most = max(own, needed)
    if own != needed and (most % 64 or abs(own - needed) > most / 200):
        raise ValueError(f"the draft has another vocabulary: {own:,} tokens, and the model {needed:,}")


class Drafter:
    """Call `propose` before each step of the model, and `take` with the tokens chosen at each position.

    Every rank goes by the first one's draft tokens, so that all take the same steps.
    """

    def __init__(self, model: CausalLM, proposer: DraftModel | Lookup) -> None:
        self._model, self._proposer = model, proposer
        # Ranks may hold unequal parts of a model, and so estimate different costs.
        self._length = DraftLength(self._agreed([round(1e6 * proposer.relative_cost)])[0] / 1e6)
        self._texts: dict[int, RowText] = {}
        self._leads: dict[int, int] = {}  # tokens that each row has accepted beyond the slowest row
        self._is_first_position = True  # of a step, which needs no draft token
        self._verified = self._accepted = 0
        self._is_quantized = any(isinstance(weight, QuantizedTensor) for weight in model.parameters())

    def start(self, row: int, tokens: Iterable[int], sampling: SamplingState, expected: int) -> None:
        self._texts[row], self._leads = RowText(array("i", tokens), sampling, expected), {}

    def propose(
        self, most: Mapping[int, int], stops: Collection[int], lockstep: bool
    ) -> dict[int, list[int]]:
        """Return up to `most` draft tokens for each row. In `lockstep`, rows gain only if all accept.

        One that is not worth verifying still counts for the acceptance rate, against the model's choice.
        """
        for row in most:
            self._texts[row].draft.clear()
        least = min(self._leads.get(row, 0) for row in most)
        self._leads = {row: self._leads.get(row, 0) - least for row in most}
        room = self._room(len(most))
        offers = sorted(self._offers(most, stops, lockstep, room), key=lambda offer: -offer[0])
        count = self._length.worth_verifying(len(most), [chance for chance, _ in offers[:room]])
        count -= count % len(most) if lockstep else 0
        self._verified, self._is_first_position = self._verified + count, True
        counts = Counter(row for _, row in offers[:count])
        return {row: self._texts[row].draft_ids()[: counts[row]] for row in most}

    def take(self, tokens: Mapping[int, int]) -> None:
        if not self._is_first_position:
            self._accepted += len(tokens)
            if len(tokens) < len(self._leads):
                self._leads.update({row: self._leads[row] + 1 for row in tokens})
        self._is_first_position = False
        for row, token in tokens.items():
            text = self._texts[row]
            text.tokens.append(token)
            if text.draft:
                proposed = text.draft.pop(0)
                self._length.record(proposed.percent, proposed.token == token)

    def pop_counts(self) -> tuple[int, int]:
        """Return how many draft tokens were verified, and how many accepted, since the last call."""
        counts, self._verified, self._accepted = (self._verified, self._accepted), 0, 0
        return counts

    def _room(self, rows: int) -> int:
        """Count the draft tokens that a step can take before the CPU's products would round differently."""
        if self._model.device.type == "cpu" and (self._is_quantized or may_round_floats()):
            return max(0, FEW_ROWS - rows)
        return rows * MAX_DRAFT_TOKENS

    def _offers(
        self, most: Mapping[int, int], stops: Collection[int], lockstep: bool, room: int
    ) -> list[tuple[float, int]]:
        """Propose draft tokens, and return each one's chance of saving a step, with its row."""
        length, offers, rows = self._length, list[tuple[float, int]](), len(most)
        together = rows if lockstep else 1
        # A batch waits for its slowest row, so a row that leads gains little.
        alive = {row: 2 / (2 + self._leads[row]) for row, own in most.items() if own > 0}
        for depth in range(1, MAX_DRAFT_TOKENS + 1):
            if min(len(alive), room - len(offers)) < together:
                break
            chance = length.rate() ** together * max(alive.values())
            if not (length.goes_on if offers else length.starts)(rows, chance):
                break
            texts, chances = {row: self._texts[row] for row in alive}, {}
            proposals = self._agreed(without_gradients(self._proposer.propose, texts))
            for (row, text), (token, percent) in zip(texts.items(), proposals, strict=True):
                if token != NO_TOKEN and token not in stops:
                    text.draft.append(DraftToken(token, percent))
                    chances[row] = length.chance(percent)
            if lockstep:
                chances = dict.fromkeys(chances, math.prod(chances.values())) if len(chances) == rows else {}
            offers += [(alive[row] * own, row) for row, own in chances.items()]
            alive = {row: alive[row] * own for row, own in chances.items() if most[row] > depth}
        return offers

    def _agreed(self, integers: list[Any]) -> list[Any]:
        if self._model.process_group is None:
            return integers
        return agree_on(torch.tensor(integers), self._model).tolist()
