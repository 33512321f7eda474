"""Chooses the draft length from the acceptance rate: a draft token must be likely to save more than it costs.

Costs are shares of a plain decode step. They are estimates, so the same input always takes the same steps.
"""

from collections.abc import Iterable

_VERIFY_COST = 0.12  # of each further token in a step; about right for a CPU, and too high for a GPU
_PERFECT_SPEEDUP = 3  # over plain decoding, if every draft token is accepted
_FADING = 0.95  # what each draft token leaves of the earlier ones' weight
_PRIOR_WEIGHT, _PRIOR_RATE = 4, 0.65  # as if this many draft tokens had been accepted at this rate
_PROBING = 0.02  # the share of the time that goes into watching a proposer which does not pay


class DraftLength:
    """Tracks the acceptance rate. `relative_cost` is what a step of the proposer costs."""

    def __init__(self, relative_cost: float) -> None:
        self._relative_cost = relative_cost
        self._proposed = self._claimed = self._accepted = 0.0  # fading sums over the draft tokens
        self._idle = 0  # steps since the last proposal

    def record(self, percent: int, accepted: bool) -> None:
        """Note whether the model chose a draft token in which the proposer had this much confidence."""
        self._proposed = _FADING * self._proposed + 1
        self._claimed = _FADING * self._claimed + percent / 100
        self._accepted = _FADING * self._accepted + accepted

    def rate(self) -> float:
        return (self._accepted + _PRIOR_WEIGHT * _PRIOR_RATE) / (self._proposed + _PRIOR_WEIGHT)

    def chance(self, percent: int) -> float:
        """Estimate a draft token's chance: the proposer's confidence, scaled by how its claims have fared."""
        claim = max(percent, 1) / 100
        trust = (self._accepted + _PRIOR_WEIGHT * claim) / (self._claimed + _PRIOR_WEIGHT * claim)
        return min(trust * claim, 0.99)

    def starts(self, rows: int, chance: float) -> bool:
        """Say whether a step proposes at all. A proposer that does not pay is still probed now and then."""
        self._idle += 1
        if not self.goes_on(rows, chance) and _PROBING * self._idle < self._relative_cost:
            return False
        self._idle = 0
        return True

    def goes_on(self, rows: int, chance: float) -> bool:
        """Say whether to propose a further token, which has this `chance` of saving a step."""
        return self._pays(chance, self._relative_cost + _verify_cost(rows))

    def worth_verifying(self, rows: int, chances: Iterable[float]) -> int:
        """Count the proposed tokens whose chances make up for their places in the verify step."""
        return sum(self._pays(chance, _verify_cost(rows)) for chance in chances)

    def _pays(self, chance: float, cost: float) -> bool:
        """An accepted token saves only what it would cost in a later step, which has a draft too."""
        speedup = 1 + (_PERFECT_SPEEDUP - 1) * self.rate() ** 2
        return chance / speedup > cost


def _verify_cost(rows: int) -> float:
    """Return the cost of one more token for each row. A batch has less idle arithmetic to spend."""
    return _VERIFY_COST * rows / (1 + _VERIFY_COST * (rows - 1))
