"""Keeps an operator from ignoring an option that its call has gained since the operator was written."""

from typing import Any

from torch import Tensor


def unknown_field_refusal(call: Any, *known: str) -> str | None:
    """Refuses a call in which any field but the `known` ones is not at its default."""
    defaults = type(call)._field_defaults
    for name, value in zip(type(call)._fields, call, strict=True):
        if name not in known and (
            name not in defaults or isinstance(value, Tensor) or value != defaults[name]
        ):
            return f"it does not take the option {name}"
    return None
