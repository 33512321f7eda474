"""The draft length, judged by what the steps of a simulated model would cost."""

import random

import pytest
import torch

from models.generation.speculative.draft_length import DraftLength
from models.generation.speculative.drafter import Drafter
from models.generation.speculative.proposers import DraftToken


class Simulation:
    """Is both a model whose step costs `1 + slope * (tokens - 1)`, and its proposer. The right token is 1."""

    process_group, device, parameters = None, torch.device("cpu"), tuple

    def __init__(self, acceptance, cost=0.08, slope=0.12, confidence=60):
        self.acceptance, self.relative_cost, self.slope, self.confidence = acceptance, cost, slope, confidence
        self.random, self.spent, self.proposals = random.Random(0), 0.0, 0

    def step(self, tokens):
        return 1 + self.slope * (tokens - 1)

    def propose(self, texts):
        self.spent += self.relative_cost * self.step(len(texts))
        self.proposals += 1
        chances = [self.acceptance(len(text.tokens), row) for row, text in texts.items()]
        return [DraftToken(int(self.random.random() < chance), self.confidence) for chance in chances]

    def speedup(self, count=256, rows=1, lockstep=False):
        drafter, left = Drafter(self, self), dict.fromkeys(range(rows), count)
        for row in left:
            drafter.start(row, [1], None, 0)
        while left := {row: n for row, n in left.items() if n}:
            drafts = drafter.propose({row: n - 1 for row, n in left.items()}, (), lockstep)
            self.spent += self.step(len(left) + sum(map(len, drafts.values())))
            while drafts:
                drafter.take(dict.fromkeys(drafts, 1))
                left.update({row: left[row] - 1 for row in drafts})
                accepted = {row: own[1:] for row, own in drafts.items() if own[:1] == [1]}
                drafts = {} if lockstep and len(accepted) < len(drafts) else accepted
        return count * self.step(rows) / self.spent


def best_fixed(rate, cost, slope):
    return max(sum(rate**i for i in range(k + 1)) / (1 + k * (cost + slope)) for k in range(16))


@pytest.mark.parametrize("confidence", [60, 99])
@pytest.mark.parametrize(
    ("rate", "cost", "slope"), [(0.7, 0.08, 0.12), (0.95, 0.02, 0.1), (0.5, 0.001, 0.2), (0.85, 0.15, 0.1)]
)
def test_it_comes_close_to_the_best_fixed_length(rate, cost, slope, confidence):
    assert Simulation(lambda *_: rate, cost, slope, confidence).speedup(800) > 0.85 * best_fixed(
        rate, cost, slope
    )


@pytest.mark.parametrize(("count", "rows", "lockstep"), [(80, 1, False), (200, 8, False), (200, 8, True)])
@pytest.mark.parametrize(("rate", "cost"), [(0, 0.08), (0.1, 0.001), (0.3, 0.4), (1, 1), (0.5, 3)])
def test_a_poor_draft_costs_at_most_a_tenth(rate, cost, count, rows, lockstep):
    assert Simulation(lambda *_: rate, cost).speedup(count, rows, lockstep) >= 1 / 1.1


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_batch_gains_from_a_good_proposer(lockstep):
    assert Simulation(lambda *_: 0.97, cost=0.001, slope=0.05, confidence=84).speedup(400, 2, lockstep) > 1.3


@pytest.mark.parametrize(("percent", "accepted"), [(2, True), (99, False)])
def test_the_outcomes_correct_a_proposers_confidence(percent, accepted):
    length = DraftLength(0.1)
    for _ in range(50):
        length.record(percent, accepted)
    assert length.chance(percent) == pytest.approx(float(accepted), abs=0.2)


def test_one_fast_row_does_not_slow_a_batch_that_waits_for_the_others():
    assert Simulation(lambda length, row: row == 0, cost=0.001).speedup(100, rows=4) >= 1 / 1.1


def test_probes_are_rare_and_find_a_text_that_has_become_easy():
    useless = Simulation(lambda *_: 0, cost=0.2)
    assert useless.speedup(1000) > 0.95 and useless.proposals < 1000 / 6
    assert Simulation(lambda length, row: length > 300).speedup(1000) > 1.7
