"""How many guesses pay, judging by what steps have cost and by how often guesses were right.

The answers depend on the clock, but never change a token: only how many steps the tokens take.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

_OVERHEAD = 8  # until it is measured, a step costs as much as this many more tokens in it would
_WARM_UP = 4  # steps of a size that may compile, record or wait for a disk, and of which the fastest counts
_QUICK = 0.05  # seconds; a step that takes less is much of it Python, until it is replayed
_COLD = 2.5  # times its later cost, that such a step takes while it warms up
_STALE = 64  # rounds after which a step of few tokens is worth measuring again
_ALLOWANCE = 0.07  # the share of a plain run's time that guessing may lose
_HORIZON = 64  # tokens of an answer whose allowance may be spent ahead
_PROBING = 0.02  # the share of the time that goes into watching a guesser which does not pay
_GRADES = 8  # of a guesser's confidence


@dataclass
class _Measured:
    """The steps of one size."""

    tokens: int
    seconds: float  # the estimate
    least: float = math.inf
    count: int = 0
    round: int = 0  # of the latest


class Costs:
    """What a step takes, by its tokens."""

    def __init__(self) -> None:
        self._sizes: dict[int, _Measured] = {}
        self._curve: list[tuple[int, float]] = []

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def of(self, tokens: int) -> float:
        """On the line between two measured sizes, or scaled from the nearest."""
        place = bisect(self._curve, (tokens,))
        (few, short), (many, long) = (
            self._curve[min(max(0, i), len(self._curve) - 1)] for i in (place - 1, place)
        )
        if few == many:
            return short * (tokens + _OVERHEAD) / (few + _OVERHEAD)
        return short + (long - short) * (tokens - few) / (many - few)

    def add(self, tokens: int, seconds: float, expected: float, now: int) -> None:
        own = self._sizes.setdefault(_size(tokens), _Measured(tokens, expected))
        own.least, own.count, own.round = min(own.least, seconds), own.count + 1, now
        if own.count <= _WARM_UP:
            own.seconds = min(seconds, expected) if own.count == 1 else own.least
        else:  # mostly it is the machine that has become slower or faster, for all sizes alike
            change = min(seconds / own.seconds, 2)
            own.seconds *= change**0.1
            for each in self._sizes.values():
                each.seconds, each.least = each.seconds * change**0.3, each.least * change**0.3
        # An unlucky time would otherwise keep its size out of use for good. Those of prompts are rare.
        self._sizes = {
            size: each
            for size, each in self._sizes.items()
            if each.round >= now - _STALE or each.tokens > 128
        }
        falling = [self._sizes[size] for size in sorted(self._sizes, reverse=True)]
        bounds = accumulate((each.seconds for each in falling), min)  # fewer tokens never cost more
        self._curve = [(each.tokens, bound) for each, bound in zip(falling, bounds, strict=True)][::-1]

    def measured(self, tokens: int) -> _Measured | None:
        return self._sizes.get(_size(tokens))


def _size(tokens: int) -> int:
    """Sizes up to 16 are kept apart, and larger ones to a few percent."""
    return round(16 * math.log2(tokens + _OVERHEAD))


class Average:
    """A sum over a count, in which older entries fade."""

    def __init__(self, fading: float) -> None:
        self._fading, self._sum, self._count = fading, 0.0, 0.0

    def add(self, amount: float, count: float = 1) -> None:
        self._sum, self._count = self._fading * self._sum + amount, self._fading * self._count + count

    def extend(self, count: float) -> None:
        """Raises the latest entry's count."""
        self._count += count

    def mean(self, prior: float, weight: float) -> float:
        """As if `weight` more entries had been `prior`."""
        return (self._sum + weight * prior) / (self._count + weight)


class Pace:
    """`relative_cost` stands in for the guesser's times until it has some."""

    def __init__(self, relative_cost: float) -> None:
        self._relative_cost, self._steps, self._guessing = relative_cost, Costs(), Costs()
        self._right = Average(0.95)
        # By how much guesses are more often right than the guesser claims.
        self._surplus, self._surplus_by_grade = Average(0.97), [Average(0.97) for _ in range(_GRADES)]
        self._seconds_a_token = Average(0.9)
        self._round, self._rows = 0, 1
        self._spent = 0.0  # on this round's guesses
        self._idle = 0.0  # seconds since the last guess
        self._credit = 0.0  # the allowance so far, plus what guessing has won
        self._budget = 0.0  # what this round may lose

    def chance(self, percent: int | None = None) -> float:
        """That a guess is right, if the guesser is this sure of it."""
        if percent is None:
            return self._right.mean(0.65, 2)
        claimed = percent / 100
        surplus = self._surplus_by_grade[percent * _GRADES // 101].mean(self._surplus.mean(0.1, 4), 8)
        return min(max(claimed + surplus, 0), 0.99)

    def judged(self, percent: int, right: bool) -> None:
        self._right.add(right)
        for average in (self._surplus, self._surplus_by_grade[percent * _GRADES // 101]):
            average.add(right - percent / 100)

    def opens(self, rows: int, unread: int, left: int, chance: float) -> bool:
        """Whether a round makes a first guess, which takes `unread` tokens. Answers have `left` to go."""
        self._rows, plain = rows, self._steps.of(rows)
        self._budget = self._credit + _ALLOWANCE * plain * min(left, _HORIZON)
        if not self._knows_plain_steps(plain) or self._guess_cost(unread) > self._budget:
            return False
        return self._guess_cost(rows) <= _PROBING * self._idle or self.goes_on(rows, rows, rows, chance)

    def goes_on(self, tokens: int, rows: int, alive: float, chance: float) -> bool:
        """Whether more guesses for `rows` rows pay, in a step that has `tokens` already.

        `alive` is how many of these rows are expected to get that far, and each further guess has `chance`.
        """
        price, cost, before, won = self._price(), self._guess_cost(rows), self._steps.of(tokens), 0.0
        for more in (1, 2, 3):  # a kernel may take its tokens several at a time
            won += price * alive * chance**more
            if won > more * cost + self._steps.of(tokens + more * rows) - before:
                return True
        return False

    def worth_feeding(self, chances: Sequence[float]) -> int:
        """How many of the guesses that were made, given the falling chances that each yields a token."""
        price = self._price()
        gains = [
            price * won - self._steps.of(self._rows + count) if self._affords(count) else -math.inf
            for count, won in enumerate(accumulate(chances, initial=0))
        ]
        return gains.index(max(gains))

    def guessed(self, tokens: int, seconds: float) -> None:
        self._guessing.add(tokens, seconds, self._guess_cost(tokens), self._round)
        self._spent, self._idle = self._spent + min(seconds, 10 * self._guess_cost(tokens)), 0.0

    def stepped(self, rows: int, tokens: int, guesses: int, seconds: float) -> None:
        """Ends a round's work, which gave each of `rows` a token. The `guesses` are among its `tokens`."""
        self._round, self._rows = self._round + 1, rows
        self._steps.add(tokens, seconds, self._steps.of(tokens) if self._steps else seconds, self._round)
        seconds = min(seconds, 3 * self._steps.of(tokens))
        plain = self._steps.of(rows) if guesses else seconds
        self._credit += (1 + _ALLOWANCE) * plain - seconds - self._spent
        if tokens == rows + guesses:  # no prompt
            self._seconds_a_token.add(seconds + self._spent, rows)
        self._spent, self._idle = 0.0, self._idle + seconds

    def won(self, tokens: float) -> None:
        """Tokens that right guesses gave."""
        self._credit += (1 + _ALLOWANCE) * tokens * self._steps.of(self._rows) / self._rows
        self._seconds_a_token.extend(tokens)

    def _is_cold(self, tokens: int) -> bool:
        own = self._steps.measured(tokens)
        return self._steps.of(self._rows) < _QUICK and (own is None or own.count < _WARM_UP)

    def _affords(self, guesses: int) -> bool:
        """Whether the budget covers a cold step that wins nothing, which the costs do not foresee.

        In a batch it has to cover a plain step too: a row that ends early leaves the others a cold size.
        """
        tokens = self._rows + guesses
        if guesses == 0 or not self._is_cold(tokens):
            return True
        loss = _COLD * self._steps.of(tokens) - (self._steps.of(1) if self._rows == 1 else 0)
        return loss <= self._budget - self._spent

    def _knows_plain_steps(self, plain: float) -> bool:
        """The less guessing wins, the better one has to know what it competes with."""
        own = self._steps.measured(self._rows)
        if own is None or self._is_cold(self._rows):
            return False
        return self._round - own.round <= (4 if self._price() > 0.8 * plain / self._rows else _STALE)

    def _price(self) -> float:
        """The seconds that one more token from this round saves a later one."""
        plain = self._steps.of(self._rows) / self._rows
        return min(plain, self._seconds_a_token.mean(plain, 1))

    def _guess_cost(self, tokens: int) -> float:
        return self._guessing.of(tokens) if self._guessing else self._relative_cost * self._steps.of(tokens)
