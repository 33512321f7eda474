"""Calling a transformers mask function on symbols instead of indices gives its formula.

Unlike a look into the function's closure, this also works while `torch.compile` traces it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Term:
    """A term is an expression in the batch row b, the query q and the key k, such as `(k>(q-#))`.

    Each `#` of `text` stands for the next of `values`. `factors` are the terms that `&` joined into this one.
    """

    device = None

    def __init__(self, text: str, values: tuple[Any, ...] = (), factors: "list[Term] | None" = None) -> None:
        self.text, self.values = text, values
        self.factors = [self] if factors is None else factors

    def _binary(self, sign: str, other: object) -> "Term":
        right = other if isinstance(other, Term) else Term("#", (other,))
        return Term("(" + self.text + sign + right.text + ")", self.values + right.values)

    def __sub__(self, other: object) -> "Term":
        return self._binary("-", other)

    def __floordiv__(self, other: object) -> "Term":
        return self._binary("//", other)

    def __le__(self, other: object) -> "Term":
        return self._binary("<=", other)

    def __ge__(self, other: object) -> "Term":
        return self._binary(">=", other)

    def __gt__(self, other: object) -> "Term":
        return self._binary(">", other)

    def __eq__(self, other: object) -> "Term":  # type: ignore[override]
        return self._binary("==", other)

    def __abs__(self) -> "Term":
        return Term("abs" + self.text, self.values)

    def __and__(self, other: "Term") -> "Term":
        return Term("and", (), self.factors + other.factors)

    def __or__(self, other: "Term") -> "Term":
        return other if self.text == "false" else Term("or", (self, other))

    def __bool__(self) -> bool:
        raise TypeError("a mask function that branches on its indices has no formula")

    def new_ones(self, *args: object, **kwargs: object) -> "Term":
        return Term("true", (), [])

    def new_zeros(self, *args: object, **kwargs: object) -> "Term":
        return Term("false")

    def to(self, device: None) -> "Term":
        return self


class _Lookups(TorchFunctionMode):
    """This mode makes `tensor[b, q]` a term."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Term:
        if function.__name__ != "__getitem__" or not isinstance(args[0], Tensor):
            raise TypeError(f"{function.__name__} has no formula")
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        text, values = "#", (args[0],)
        for index in indices:
            text, values = text + "[" + index.text + "]", values + index.values
        return Term(text, values)


def factors_of(mask_function: Callable[..., Any]) -> list[Term]:
    """List the conditions that must all hold for query q to see key k."""
    try:
        with _Lookups():
            return mask_function(Term("b"), Term("h"), Term("q"), Term("k")).factors
    except Exception:  # a user's function may do anything; on real indices its own errors come back
        return [Term("unknown")]
