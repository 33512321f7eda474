"""Each backend has an ordered list of operators for each call, and the first that accepts the call runs."""

import contextlib
import re
from collections.abc import Iterator
from threading import get_ident
from typing import Any

from layers._support import checks
from layers.backends import cpu, cuda, npu, reference
from layers.backends.ops import Call, Operator, Operators

# Keyed by device type. Every list goes on with the reference, which accepts everything.
_BACKENDS: dict[str, Operators] = {
    "reference": {},
    "cpu": cpu.OPERATORS,
    "cuda": cuda.OPERATORS,
    "npu": npu.OPERATORS,
}
_OPERATORS = {
    name: {call: (*operators.get(call, ()), *last) for call, last in reference.OPERATORS.items()}
    for name, operators in _BACKENDS.items()
}
_EXPLAINING: dict[int, list[str]] = {}  # by thread


def check_name(backend: str | None) -> str | None:
    checks.one_of("backend", backend, [None, *_BACKENDS])
    return backend


def _operators(call: Call, backend: str | None) -> tuple[Operator, ...]:
    name = backend or ("cpu" if call[0].is_cpu else call[0].device.type)
    return _OPERATORS[name if name in _OPERATORS else "reference"][type(call)]


def run(call: Call, backend: str | None) -> Any:
    if _EXPLAINING and (lines := _EXPLAINING.get(get_ident())) is not None:
        title = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", type(call).__name__.removesuffix("Call"))
        lines.append(f"{title.lower()}: {explain(call, backend)}")
    # A small step on the CPU is mostly Python, so it is spared a function call.
    on_cpu = backend is None and call[0].is_cpu
    for operator in _OPERATORS["cpu"][type(call)] if on_cpu else _operators(call, backend):
        if operator.refusal(call) is None:
            break
    return operator.run(call)


def explain(call: Call, backend: str | None) -> str:
    """Name the operator that `run` would use, and give a line to each faster one with its reason."""
    reasons = []
    for operator in _operators(call, backend):
        reason = operator.refusal(call)
        if reason is None:
            break
        reasons.append(f"  not {operator.name}: {reason}")
    return "\n".join([f"uses {operator.name}", *reasons])


@contextlib.contextmanager
def explaining() -> Iterator[list[str]]:
    """Collect the explanation of each call that this thread runs meanwhile."""
    try:
        yield _EXPLAINING.setdefault(get_ident(), [])
    finally:
        _EXPLAINING.pop(get_ident(), None)
