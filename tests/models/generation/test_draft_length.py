"""How many guesses are made, on a clock that only the simulated steps move."""

import random
from collections import Counter

import pytest

from models.generation.speculative import drafter as drafting
from models.generation.speculative.proposers import Guess


class Machine:
    """A model whose step takes `1 + slope * (tokens - 1)` seconds, and a draft `cost` times as slow."""

    process_group = None

    def __init__(self, monkeypatch, right, cost=0.08, slope=0.04, claimed=None, first_guess=0.0, noise=0.0):
        self.right, self.cost, self.slope, self.first_guess, self.noise = (
            right,
            cost,
            slope,
            first_guess,
            noise,
        )
        self.relative_cost, self.now, self.read = claimed or cost, 0.0, {}
        self.random, self.guesses = random.Random(0), 0
        monkeypatch.setattr(drafting, "perf_counter_ns", lambda: int(self.now * 1e9))

    def step(self, tokens):
        return 1 + self.slope * (tokens - 1)

    def warming(self, tokens):
        return 1

    def unread(self, texts):
        return sum(max(1, len(text.tokens) - self.read.get(row, 0)) for row, text in texts.items())

    def guess(self, texts):
        self.now += self.cost * self.step(self.unread(texts)) + self.first_guess
        self.first_guess, self.guesses = 0, self.guesses + 1
        self.read.update({row: len(text.tokens) + len(text.guesses) for row, text in texts.items()})
        return [
            Guess(int(self.random.random() < self.right(len(text.tokens), row)), 60)
            for row, text in texts.items()
        ]

    def speed_up(self, count=256, prompt=40, rows=1):
        """The right token is always 1."""
        drafter, left, plain = drafting.Drafter(self, self), dict.fromkeys(range(rows), count), 0.0
        for row in left:
            drafter.start(row, [1] * prompt, None, 0)
        self.now -= self.first_guess
        while left := {row: n for row, n in left.items() if n}:
            guesses = drafter.guess({row: n - 1 if plain else 0 for row, n in left.items()}, (), False)
            tokens = len(left) + sum(map(len, guesses.values())) if plain else rows * prompt
            drafter.feeding(tokens)
            self.now += (
                self.step(tokens) * self.warming(tokens) * (1 + 3 * (self.random.random() < self.noise))
            )
            plain = (self.step(rows * prompt) + (count - 1) * self.step(rows)) * (1 + 3 * self.noise)
            while guesses:
                drafter.take(dict.fromkeys(guesses, 1))
                left.update({row: left[row] - 1 for row in guesses})
                guesses = {row: own[1:] for row, own in guesses.items() if own[:1] == [1]}
        return plain / self.now


def best_fixed(right, cost, slope):
    return max(sum(right**i for i in range(k + 1)) / (1 + k * (cost + slope)) for k in range(16))


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize(
    ("right", "cost", "slope"), [(0.7, 0.08, 0.04), (0.95, 0.02, 0.01), (0.5, 0.001, 0.2), (0.85, 0.25, 0.05)]
)
def test_it_comes_close_to_the_best_fixed_number(monkeypatch, right, cost, slope, noise):
    machine = Machine(monkeypatch, lambda *_: right, cost, slope, noise=noise)
    assert machine.speed_up(800, prompt=10) > 0.85 * best_fixed(right, cost, slope)


@pytest.mark.parametrize(
    ("count", "prompt", "rows"), [(24, 40, 1), (256, 40, 1), (64, 4000, 1), (200, 30, 8)]
)
@pytest.mark.parametrize(
    ("right", "cost", "slope"),
    [(0, 0.08, 0.04), (0.1, 0.001, 0.3), (0.3, 0.4, 0.1), (1, 1, 0.1), (0.5, 3, 0.1), (0.8, 0.08, 1)],
)
def test_a_poor_draft_costs_at_most_a_tenth(monkeypatch, right, cost, slope, count, prompt, rows):
    assert Machine(monkeypatch, lambda *_: right, cost, slope).speed_up(count, prompt, rows) >= 1 / 1.1


class SmallMachine(Machine):
    """Steps of 15 ms, and the first three of each size take longer, as they do until they are replayed."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.runs = Counter()

    def step(self, tokens):
        return 0.015 * super().step(tokens)

    def warming(self, tokens):
        self.runs[tokens] += 1
        return {1: 2, 2: 2, 3: 4}.get(self.runs[tokens], 1)


@pytest.mark.parametrize("right", [0.1, 0.5, 0.9])
@pytest.mark.parametrize(("count", "rows"), [(16, 1), (24, 2), (32, 4), (128, 1)])
def test_short_answers_do_not_pay_for_warming_up_steps_with_guesses(monkeypatch, count, rows, right):
    def speed_up(cost):
        return SmallMachine(monkeypatch, lambda *_: right, cost, slope=0.08).speed_up(count, 2, rows)

    assert speed_up(0.001) >= speed_up(1000) / 1.1  # the second is too slow to be asked


def test_one_fast_row_does_not_slow_a_batch_that_waits_for_the_others(monkeypatch):
    machine = Machine(monkeypatch, lambda length, row: row == 0, cost=0.001, slope=0.1)
    assert machine.speed_up(100, rows=4) >= 1 / 1.1


def test_a_draft_that_is_slower_than_its_size_suggests(monkeypatch):
    assert Machine(monkeypatch, lambda *_: 0.6, cost=1, claimed=0.1).speed_up() >= 1 / 1.1


def test_probes_are_rare_and_find_a_text_that_has_become_easy(monkeypatch):
    useless = Machine(monkeypatch, lambda *_: 0, cost=0.2)
    assert useless.speed_up(1000) > 0.95 and useless.guesses < 1000 / 6
    assert Machine(monkeypatch, lambda length, row: length > 300, cost=0.2).speed_up(1000) > 1.7


def test_a_slow_first_guess_does_not_end_the_guessing(monkeypatch):
    assert Machine(monkeypatch, lambda *_: 0.8, first_guess=500).speed_up() > 1.8
