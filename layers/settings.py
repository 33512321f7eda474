"""An assignment to a module's public attribute either takes effect in the next call or is refused."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

from torch import nn

from layers import backends
from layers._support import checks
from layers._support.edits import note_edit

Check = Callable[[str, Any], Any]  # from an attribute's name and a value to what is stored


class Configured(nn.Module):
    """This module knows which of its settings may change.

    `_fixed` names those from which something else was derived, such as a table or the shape of a cache.
    Each call reads all others, and `_checks` holds their checks, which also serve the constructor.
    """

    _fixed: ClassVar[tuple[str, ...]] = ()
    _checks: ClassVar[Mapping[str, Check]] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed and hasattr(self, name):
            keep(self, name, value)
            return
        if name in self._checks:
            value = self._checks[name](name, value)
        elif name == "backend":
            backends.check_name(value)
        note_edit()
        super().__setattr__(name, value)


def keep(owner: object, name: str, value: object) -> None:
    """Refuse any value but the one that the attribute has."""
    held = getattr(owner, name)
    if not (
        value is held
        or (isinstance(value, (int, float)) and isinstance(held, (int, float)) and value == held)
    ):
        refuse_change(owner, name, value)


def refuse_change(owner: object, name: str, value: object) -> NoReturn:
    shown = repr(value) if isinstance(value, (int, float, str, dict)) else checks.describe(value)
    raise AttributeError(
        f"{name} is fixed once {type(owner).__name__} is built, so it cannot become {shown}; "
        "build a new module instead"
    )


def flag(name: str, value: object) -> bool:
    checks.one_of(name, value, (True, False))
    return bool(value)


def count(name: str, value: object) -> int:
    return checks.integer(name, value, 0)


def not_negative(name: str, value: object) -> float:
    return checks.positive(name, value, or_zero=True)


def probability(name: str, value: object) -> float:
    number = not_negative(name, value)
    if number >= 1:
        raise ValueError(f"{name} must be below 1, got {value}")
    return number


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)
