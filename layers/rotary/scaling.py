"""Each scaling rule gives the frequency of every channel pair, and the amplitude of cos and sin.

The float32 steps are ordered to round as transformers' do, since a position multiplies any difference.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._support import checks
from layers.settings import flag, keep

Spectrum = tuple[Tensor, float | Tensor]


class Scaling:
    """This holds a checked block of transformers' `rope_parameters`, and the sizes that it applies to."""

    def __init__(
        self,
        head_size: int,
        rotary_dim: int | None,
        trained_length: int,
        base: float | None,
        parameters: Mapping[str, Any] | None,
        fixed_length: int | None = None,
    ) -> None:
        if parameters is not None and not isinstance(parameters, Mapping):
            raise ValueError(f"scaling must be a mapping like rope_parameters, got {parameters!r}")
        given = {name: value for name, value in (parameters or {}).items() if value is not None}
        self.rope_type: str = rope_type_of(given)
        checks.one_of("rope_type", self.rope_type, RULES)
        self.parameters = {name: checked(name, value) for name, value in given.items()}
        for name in self.rule.required:
            if name not in given:
                raise ValueError(f"{self.rope_type} scaling needs {name!r}, got only {sorted(given)}")
        if self.rope_type == "default" and given.get("factor", 1) != 1:
            raise ValueError(f"a factor of {given['factor']} needs a rope_type that scales, such as 'yarn'")
        if self.rope_type == "yarn" and not {"factor", "original_max_position_embeddings"} & given.keys():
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
        fraction = 1 if self.rope_type == "proportional" else given.get("partial_rotary_factor")
        implied = None if fraction is None else int(head_size * fraction)
        # As in transformers, an odd width rotates one channel more than it spaces the pairs over.
        rounded = implied + implied % 2 if implied and implied < head_size else implied
        rounded = given.get("rope_dim", rounded)  # in vLLM it wins over the fraction
        self.rotary_dim = checks.integer("rotary_dim", _agreed("rotary_dim", rotary_dim, rounded, head_size))
        self.span: int = given.get("rope_dim") or implied or self.rotary_dim
        if self.rotary_dim % 2 or self.rotary_dim > head_size:
            raise ValueError(
                f"rotary_dim must be even and at most head_size {head_size}, got {self.rotary_dim}"
            )
        for name in ("short_factor", "long_factor"):
            if name in given and len(given[name]) != self.rotary_dim // 2:
                raise ValueError(f"{name} must have {self.rotary_dim // 2} entries, got {len(given[name])}")
        self.sections: list[int] = self.parameters.get("mrope_section", [])
        if (self.sections or given.get("mrope_interleaved")) and sum(self.sections) != self.rotary_dim // 2:
            raise ValueError(
                f"mrope_section must add up to the {self.rotary_dim // 2} rotated pairs, "
                f"got {given.get('mrope_section')}"
            )
        for name, rope_type in _ONLY_FOR.items():
            if name in given and self.rope_type != rope_type:
                raise ValueError(
                    f"{name!r} belongs to {rope_type} scaling, but rope_type is {self.rope_type!r}"
                )

        self.fixed_length = None if fixed_length is None else checks.integer("fixed_length", fixed_length)
        limit = self.rule.steady_length if fixed_length is None else None
        # Calls up to this length share one set of frequencies. None if all calls do.
        self.steady_length = None if limit is None else limit(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:  # a module has built its table from these
            keep(self, name, value)
        super().__setattr__(name, value)

    @property
    def rule(self) -> "Rule":
        return _FIXED_DYNAMIC if "alpha" in self.parameters else RULES[self.rope_type]

    @property
    def context_length(self) -> int:
        """Return how many positions the scaled model is meant for."""
        stretches = self.rule.stretches
        return max(self.trained_length, math.ceil(self.original_length * self.factor) if stretches else 0)

    def is_steady(self, highest: int | None) -> bool:
        """Tell whether a call up to this position is known to use the frequencies of all shorter calls."""
        return self.steady_length is None or (highest is not None and highest < self.steady_length)

    def spectrum(self, length: Tensor) -> Spectrum:
        """Return frequencies and amplitude for positions below `length`, on the device of `length`."""
        if self.fixed_length is not None:
            length = torch.full_like(length, self.fixed_length)
        return self.rule.spectrum(self, length)

    def periods(self, length: Tensor, base: float | Tensor | None = None) -> Tensor:
        """Return each pair's positions per radian, before any scaling."""
        channels = torch.arange(0, self.rotary_dim, 2, dtype=torch.float32, device=length.device)
        return (self.base if base is None else base) ** (channels / self.span)


def rope_type_of(parameters: Mapping[str, Any]) -> Any:
    spellings = (parameters.get("rope_type"), parameters.get("type"), "default")
    rope_type = next(name for name in spellings if name is not None)
    return "default" if rope_type == "mrope" else rope_type  # Qwen2-VL's name for it


def default(rope: Scaling, length: Tensor) -> Spectrum:
    return 1.0 / rope.periods(length), 1.0


def linear(rope: Scaling, length: Tensor) -> Spectrum:
    return 1.0 / rope.periods(length) / rope.factor, 1.0


def proportional(rope: Scaling, length: Tensor) -> Spectrum:
    """Space the frequencies over the whole head, and leave the slowest pairs unrotated."""
    frequencies = 1.0 / rope.periods(length) / rope.parameters.get("factor", 1.0)
    frequencies[int(rope.parameters.get("partial_rotary_factor", 1.0) * rope.rotary_dim // 2) :] = 0
    return frequencies, 1.0


def dynamic(rope: Scaling, length: Tensor) -> Spectrum:
    """Apply NTK scaling: past the trained length, the base grows with the call."""
    stretch = rope.factor * length.float() / rope.trained_length - (rope.factor - 1)
    stretch = stretch.where(length > rope.trained_length, 1.0)
    return _slowest_stretched(rope, length, stretch)


def fixed_dynamic(rope: Scaling, length: Tensor) -> Spectrum:
    """Apply Hunyuan's `dynamic`, which stretches by `alpha` at every length."""
    return _slowest_stretched(rope, length, rope.parameters["alpha"])


def _slowest_stretched(rope: Scaling, length: Tensor, stretch: float | Tensor) -> Spectrum:
    exponent = rope.span / max(rope.span - 2, 1)  # a lone pair does not depend on the base
    return 1.0 / rope.periods(length, rope.base * stretch**exponent), 1.0


def ntk(rope: Scaling, length: Tensor) -> Spectrum:
    """Pair i of n is stretched by the factor to the power of ((i + 1) / n) ** mixed_b."""
    pairs, power = rope.rotary_dim // 2, rope.parameters.get("mixed_b")
    if power is None:  # as a power of 1, but rounded as in vLLM
        return 1.0 / rope.periods(length, rope.base * rope.factor) / rope.factor ** (1 / pairs), 1.0
    ranks = torch.arange(1, pairs + 1, dtype=torch.float32, device=length.device)
    return 1.0 / rope.periods(length) / (math.log(rope.factor) / pairs**power * ranks**power).exp(), 1.0


def yarn_magnitude(factor: float, mscale: float = 1.0) -> float:
    return 1.0 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def yarn(rope: Scaling, length: Tensor) -> Spectrum:
    """Fast pairs keep their frequency, slow ones are stretched by the factor, and a ramp joins them."""
    given = rope.parameters

    def pair_making(rotations: float) -> float:
        return (
            rope.rotary_dim
            * math.log(rope.original_length / (rotations * math.tau))
            / (2 * math.log(rope.base))
        )

    start, end = pair_making(given.get("beta_fast") or 32), pair_making(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, rope.rotary_dim - 1)
    pairs = torch.arange(rope.rotary_dim // 2, dtype=torch.float32, device=length.device)
    unscaled = 1 - ((pairs - start) / (end - start or 0.001)).clamp(0, 1)
    periods = rope.periods(length)
    frequencies = 1.0 / (rope.factor * periods) * (1 - unscaled) + 1.0 / periods * unscaled

    amplitude = yarn_magnitude(rope.factor)
    if given.get("mscale") and given.get("mscale_all_dim"):
        above, below = (yarn_magnitude(rope.factor, given[name]) for name in ("mscale", "mscale_all_dim"))
        amplitude = above / below
    return frequencies, given.get("attention_factor", amplitude)


def deepseek_yarn(rope: Scaling, length: Tensor) -> Spectrum:
    """Apply YaRN with an amplitude that takes each mscale even when the other is missing or zero."""
    given = rope.parameters
    above = yarn_magnitude(rope.factor, given.get("mscale", 1))
    below = yarn_magnitude(rope.factor, given.get("mscale_all_dim", 0))
    return yarn(rope, length)[0], given.get("attention_factor", above / below)


def llama3(rope: Scaling, length: Tensor) -> Spectrum:
    """Apply a YaRN-like ramp that is linear in the number of rotations, with no amplitude."""
    low, high = rope.parameters["low_freq_factor"], rope.parameters["high_freq_factor"]
    if high < low:
        raise ValueError(f"high_freq_factor must be at least low_freq_factor {low}, got {high}")
    frequencies = 1.0 / rope.periods(length)
    rotations = rope.original_length / (math.tau / frequencies)
    unscaled = ((rotations - low) / (high - low)).clamp(0, 1) if high > low else (rotations > low).float()
    return (1 - unscaled) * frequencies / rope.factor + unscaled * frequencies, 1.0


def longrope(rope: Scaling, length: Tensor) -> Spectrum:
    """Apply one factor per pair, from a second list once the call outgrows the original length."""
    given, is_long = rope.parameters, length > rope.original_length
    lists = [given["short_factor"], given["long_factor"]]
    short, long = torch.tensor(lists, dtype=torch.float32, device=length.device)
    frequencies = 1.0 / (torch.where(is_long, long, short) * rope.periods(length))
    amplitude = math.sqrt(1 + math.log(max(rope.factor, 1)) / math.log(max(rope.original_length, 2)))
    amplitude = given.get("attention_factor", amplitude)
    short_scale, long_scale = given.get("short_mscale", amplitude), given.get("long_mscale", amplitude)
    if short_scale == long_scale:
        return frequencies, short_scale
    return frequencies, torch.where(is_long, long_scale, torch.full_like(short[0], short_scale))


class Rule(NamedTuple):
    spectrum: Callable[[Scaling, Tensor], Spectrum]
    required: tuple[str, ...] = ()
    stretches: bool = False  # whether the context is the original length times the factor
    steady_length: Callable[[Scaling], int] | None = None  # for a rule that follows the call's length
    optional: tuple[str, ...] = ()  # its other keys; `from_config` drops those of other rules


_YARN_KEYS = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
RULES = {
    "default": Rule(default),
    "linear": Rule(linear, ("factor",), stretches=True),
    "dynamic": Rule(dynamic, ("factor",), stretches=True, steady_length=lambda rope: rope.trained_length),
    "yarn": Rule(yarn, stretches=True, optional=_YARN_KEYS),
    "llama3": Rule(llama3, ("factor", "low_freq_factor", "high_freq_factor")),
    "longrope": Rule(
        longrope,
        ("short_factor", "long_factor"),
        steady_length=lambda rope: rope.original_length,
        optional=("factor", "attention_factor"),
    ),
    "proportional": Rule(proportional, optional=("factor",)),
    "deepseek_yarn": Rule(deepseek_yarn, ("factor",), stretches=True, optional=(*_YARN_KEYS, "rope_dim")),
    "ntk": Rule(ntk, ("factor",), optional=("mixed_b", "rope_dim")),
}
_FIXED_DYNAMIC = Rule(fixed_dynamic)

# The last two appear in published configs, and transformers gives them no meaning either.
COMMON_KEYS = (
    "rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings",
    "finetuned", "max_position_embeddings",
)  # fmt: skip
_ONLY_FOR = {"alpha": "dynamic", "short_mscale": "longrope", "long_mscale": "longrope", "mixed_b": "ntk"}
_INTEGERS = ("original_max_position_embeddings", "rope_dim")
_FLAGS = ("truncate", "mrope_interleaved")
_POSITIVE = ("rope_theta", "factor", "attention_factor", "low_freq_factor", "high_freq_factor", *_ONLY_FOR)
# llama_4_scaling_beta scales queries inside a model's attention, and leaves the angles alone.
_OR_ZERO = (
    "partial_rotary_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "llama_4_scaling_beta",
)  # fmt: skip
_LISTS = ("short_factor", "long_factor", "mrope_section")


def checked(name: str, value: Any) -> Any:
    if name in _INTEGERS:
        return checks.integer(name, value)
    if name in _FLAGS:
        flag(name, value)
    if name in _LISTS:
        if not isinstance(value, list | tuple) or not value:
            raise ValueError(f"{name} must be a list of numbers, got {value!r}")
        if name == "mrope_section":
            return [checks.integer(name, count, 0) for count in value]
        return [checks.positive(name, factor) for factor in value]
    if name in _POSITIVE or name in _OR_ZERO:
        return checks.positive(name, value, or_zero=name in _OR_ZERO)
    known = dict.fromkeys((*COMMON_KEYS, *_INTEGERS, *_FLAGS, *_POSITIVE, *_OR_ZERO, *_LISTS))
    checks.one_of("a scaling key", name, known)
    return value


def _agreed(name: str, argument: float | None, implied: float | None, fallback: float) -> float:
    if argument is not None and implied is not None and argument != implied:
        raise ValueError(f"{name} is {argument}, but the scaling block implies {implied}")
    return next(value for value in (argument, implied, fallback) if value is not None)
