"""The choice of operator: one ordered list per backend and operation, and the first that accepts."""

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
_LADDERS = {
    name: {kind: (*operators.get(kind, ()), *last) for kind, last in reference.OPERATORS.items()}
    for name, operators in _BACKENDS.items()
}


def check_name(backend: str | None) -> str | None:
    checks.one_of("backend", backend, [None, *_BACKENDS])
    return backend


def _ladder(call: Call, backend: str | None) -> tuple[Operator, ...]:
    name = backend or ("cpu" if call[0].is_cpu else call[0].device.type)
    return _LADDERS[name if name in _LADDERS else "reference"][type(call)]


def run(call: Call, backend: str | None) -> Any:
    for operator in _ladder(call, backend):
        if operator.refusal(call) is None:
            break
    return operator.run(call)


def explain(call: Call, backend: str | None) -> str:
    """The operator that `run` would use, then a line for each faster one with its reason."""
    reasons = []
    for operator in _ladder(call, backend):
        reason = operator.refusal(call)
        if reason is None:
            break
        reasons.append(f"  not {operator.name}: {reason}")
    return "\n".join([f"uses {operator.name}", *reasons])
