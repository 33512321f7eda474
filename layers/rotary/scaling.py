"""Scaling rules. Each gives the frequency of every channel pair, and the amplitude of cos and sin.

The float32 steps are ordered to round as transformers' do, since a position multiplies any difference.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers import checks

Spectrum = tuple[Tensor, float]


class Scaling:
    """A checked block of transformers' `rope_parameters`, with the sizes that it applies to."""

    def __init__(
        self,
        head_size: int,
        rotary_dim: int | None,
        trained_length: int,
        base: float | None,
        parameters: Mapping[str, Any] | None,
    ) -> None:
        if parameters is not None and not isinstance(parameters, Mapping):
            raise ValueError(f"scaling must be a mapping like rope_parameters, got {parameters!r}")
        given = {name: value for name, value in (parameters or {}).items() if value is not None}
        self.kind: str = given.get("rope_type", given.get("type", "default"))
        checks.one_of("rope_type", self.kind, RULES)
        self.parameters = {name: _checked(name, value) for name, value in given.items()}
        for name in RULES[self.kind].required:
            if name not in given:
                raise ValueError(f"{self.kind} scaling needs {name!r}, got only {sorted(given)}")
        if self.kind == "default" and given.get("factor", 1) != 1:
            raise ValueError(f"a factor of {given['factor']} needs a rope_type that scales, such as 'yarn'")
        if self.kind == "yarn" and not {"factor", "original_max_position_embeddings"} & given.keys():
            raise ValueError(f"yarn scaling needs 'factor' or an original length, got only {sorted(given)}")
        if given.get("factor", 1) > 2**32:
            raise ValueError(f"factor must be at most 2**32, got {given['factor']}")

        self.trained_length: int = trained_length
        self.original_length: int = int(given.get("original_max_position_embeddings", trained_length))
        self.factor: float = given.get("factor", trained_length / self.original_length)
        self.base = checks.positive("base", _agreed("base", base, given.get("rope_theta"), 10_000.0))
        if self.base <= 1:
            raise ValueError(f"base must be above 1, got {self.base}")

        # The proportional rule spends its partial_rotary_factor on zero frequencies instead.
        share = 1 if self.kind == "proportional" else given.get("partial_rotary_factor")
        implied = None if share is None else int(head_size * share)
        self.rotary_dim = checks.integer("rotary_dim", _agreed("rotary_dim", rotary_dim, implied, head_size))
        if self.rotary_dim % 2 or self.rotary_dim > head_size:
            raise ValueError(
                f"rotary_dim must be even and at most head_size {head_size}, got {self.rotary_dim}"
            )
        for name in ("short_factor", "long_factor"):
            if name in given and len(given[name]) != self.rotary_dim // 2:
                raise ValueError(f"{name} must have {self.rotary_dim // 2} entries, got {len(given[name])}")

        limit = RULES[self.kind].steady_length
        # Calls up to this length share one set of frequencies. None if all calls do.
        self.steady_length = None if limit is None else limit(self)

    @property
    def context_length(self) -> int:
        """How many positions the scaled model is meant for."""
        stretches = RULES[self.kind].stretches
        return max(self.trained_length, math.ceil(self.original_length * self.factor) if stretches else 0)

    def is_steady(self, highest: int | None) -> bool:
        """Whether a call up to this position is known to use the frequencies of every shorter call."""
        return self.steady_length is None or (highest is not None and highest < self.steady_length)

    def spectrum(self, length: Tensor) -> Spectrum:
        """For a call whose highest position is `length - 1`; on the device of `length`."""
        return RULES[self.kind].spectrum(self, length)

    def periods(self, length: Tensor, base: float | Tensor | None = None) -> Tensor:
        """Positions per radian of each pair, before any scaling."""
        channels = torch.arange(0, self.rotary_dim, 2, dtype=torch.float32, device=length.device)
        return (self.base if base is None else base) ** (channels / self.rotary_dim)


def default(rope: Scaling, length: Tensor) -> Spectrum:
    return 1.0 / rope.periods(length), 1.0


def linear(rope: Scaling, length: Tensor) -> Spectrum:
    return 1.0 / rope.periods(length) / rope.factor, 1.0


def proportional(rope: Scaling, length: Tensor) -> Spectrum:
    """Spaced over the whole head, with the slowest pairs standing still."""
    frequencies = 1.0 / rope.periods(length) / rope.parameters.get("factor", 1.0)
    frequencies[int(rope.parameters.get("partial_rotary_factor", 1.0) * rope.rotary_dim // 2) :] = 0
    return frequencies, 1.0


def dynamic(rope: Scaling, length: Tensor) -> Spectrum:
    """NTK scaling: past the trained length, the base grows with the call."""
    stretch = rope.factor * length.float() / rope.trained_length - (rope.factor - 1)
    stretch = stretch.where(length > rope.trained_length, 1.0)
    exponent = rope.rotary_dim / max(rope.rotary_dim - 2, 1)  # a lone pair does not depend on the base
    return 1.0 / rope.periods(length, rope.base * stretch**exponent), 1.0


def yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1.0 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def yarn(rope: Scaling, length: Tensor) -> Spectrum:
    """Fast pairs keep their frequency, slow ones are stretched by the factor, and a ramp joins them."""
    given = rope.parameters

    def pair_with(turns: float) -> float:
        """The pair that makes this many turns over the original length."""
        return (
            rope.rotary_dim * math.log(rope.original_length / (turns * math.tau)) / (2 * math.log(rope.base))
        )

    start, end = pair_with(given.get("beta_fast") or 32), pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, rope.rotary_dim - 1)
    pairs = torch.arange(rope.rotary_dim // 2, dtype=torch.float32, device=length.device)
    unscaled = 1 - ((pairs - start) / (end - start or 0.001)).clamp(0, 1)
    periods = rope.periods(length)
    frequencies = 1.0 / (rope.factor * periods) * (1 - unscaled) + 1.0 / periods * unscaled

    amplitude = yarn_magnitude(rope.factor)
    if given.get("mscale") and given.get("mscale_all_dim"):
        amplitude = yarn_magnitude(rope.factor, given["mscale"]) / yarn_magnitude(
            rope.factor, given["mscale_all_dim"]
        )
    return frequencies, given.get("attention_factor", amplitude)


def llama3(rope: Scaling, length: Tensor) -> Spectrum:
    """Like YaRN, with a ramp that is linear in the number of turns and no amplitude."""
    low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
    if high <= low:
        raise ValueError(f"high_freq_factor must be above low_freq_factor {low}, got {high}")
    frequencies = 1.0 / rope.periods(length)
    turns = rope.original_length / (math.tau / frequencies)
    unscaled = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - unscaled) * frequencies / rope.factor + unscaled * frequencies, 1.0


def longrope(rope: Scaling, length: Tensor) -> Spectrum:
    """One searched factor per pair, from a second list once the call outgrows the original length."""
    lists = [rope.parameters["short_factor"], rope.parameters["long_factor"]]
    short, long = torch.tensor(lists, dtype=torch.float32, device=length.device)
    factors = torch.where(length > rope.original_length, long, short)
    amplitude = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(max(rope.original_length, 2)))
    return 1.0 / (factors * rope.periods(length)), rope.parameters.get("attention_factor", amplitude)


class Rule(NamedTuple):
    spectrum: Callable[[Scaling, Tensor], Spectrum]
    required: tuple[str, ...] = ()
    stretches: bool = False  # whether the context is the original length times the factor
    steady_length: Callable[[Scaling], int] | None = None  # for a rule that follows the call's length


RULES = {
    "default": Rule(default),
    "linear": Rule(linear, ("factor",), stretches=True),
    "dynamic": Rule(dynamic, ("factor",), stretches=True, steady_length=lambda rope: rope.trained_length),
    "yarn": Rule(yarn, stretches=True),
    "llama3": Rule(llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "longrope": Rule(
        longrope, ("short_factor", "long_factor"), steady_length=lambda rope: rope.original_length
    ),
    "proportional": Rule(proportional),
}

_POSITIVE = ("rope_theta", "factor", "attention_factor", "low_freq_factor", "high_freq_factor")
_OR_ZERO = ("partial_rotary_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
_PER_PAIR = ("short_factor", "long_factor")
# The last two appear in published configs, and transformers gives them no meaning either.
_OTHERS = ("rope_type", "type", "truncate", "finetuned", "max_position_embeddings")


def _checked(name: str, value: Any) -> Any:
    if name == "original_max_position_embeddings":
        return checks.integer(name, value)
    if name == "truncate":
        checks.one_of(name, value, (True, False))
    if name in _PER_PAIR:
        if not isinstance(value, list | tuple):
            raise ValueError(f"{name} must be a list of numbers, got {value!r}")
        return [checks.positive(name, factor) for factor in value]
    if name in _POSITIVE or name in _OR_ZERO:
        return checks.positive(name, value, or_zero=name in _OR_ZERO)
    checks.one_of(
        "a scaling key",
        name,
        ("original_max_position_embeddings", *_POSITIVE, *_OR_ZERO, *_PER_PAIR, *_OTHERS),
    )
    return value


def _agreed(name: str, argument: float | None, implied: float | None, fallback: float) -> float:
    if argument is not None and implied is not None and argument != implied:
        raise ValueError(f"{name} is {argument}, but the scaling block implies {implied}")
    return next(value for value in (argument, implied, fallback) if value is not None)
