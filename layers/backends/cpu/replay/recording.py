"""A recording holds a step so that it can run again without the Python between its kernels.

It is to the CPU what a CUDA graph is to a GPU: the same launches over the same memory. The recording keeps
alive every tensor that the step made or showed to PyTorch. Whoever replays it vouches for the others.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from layers._support.torch_state import DispatchMode, current_recording, is_mutating
from layers.backends.cpu import native
from layers.backends.cpu.replay import elementwise

_Result = TypeVar("_Result")
_aten = torch.ops.aten
_WITHOUT_VALUES = (_aten.empty, _aten.empty_like, _aten.new_empty, _aten.promote_types)
_OPERATOR_BYTES = 1024  # about what the objects that stand for one operator and its tensors take
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}


class Recording(DispatchMode):
    """This dispatch mode notes a step's operators and launches, and can replay them.

    `complete` becomes false once the step does something that would not come out the same again, or once
    `nbytes`, the memory that the recording keeps alive, passes `most_bytes`.
    """

    admits_raw_kernels = True

    def __init__(self, most_bytes: float = math.inf) -> None:
        super().__init__()
        self.complete = True
        self.nbytes, self._most_bytes = 0, most_bytes
        self._steps: list[Callable[[], object]] = []
        self._launches: list[Any] = []  # since the last step; they become one native call
        self._tensors: list[object] = []
        self._inside_a_step = False

    def record(self, step: Callable[[], _Result]) -> _Result:
        result = self.run(step)
        self._join_launches()
        return result

    def replay(self) -> None:
        for step in self._steps:
            step()

    def add_launch(self, launch: Any) -> None:
        self._launches.append(launch)

    def run_step(self, step: Callable[[], object]) -> None:
        self._inside_a_step = True
        step()
        self._inside_a_step = False
        self._add_step(step)

    def _add_step(self, step: Callable[[], object]) -> None:
        self._join_launches()
        self._steps.append(step)

    def _join_launches(self) -> None:
        if self._launches:
            self._steps.append(partial(native.kernels.run, *self._launches))
            self._launches = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self.complete or self._inside_a_step:
            return result
        self._tensors += result, args
        is_view = func.overloadpacket not in _WITHOUT_VALUES and _is_view(func, args, result)
        made = [] if is_view or is_mutating(func) else _each(result)
        self.nbytes += _OPERATOR_BYTES + sum(x.nbytes for x in made if isinstance(x, Tensor))
        if self.nbytes > self._most_bytes:
            self.complete = False
        elif is_view or func.overloadpacket in _WITHOUT_VALUES:
            pass
        elif not _is_repeatable(func, args):
            self.complete = False
        elif is_mutating(func):
            self._add_step(partial(func, *args, **kwargs))
        elif (launches := elementwise.launches_for(func, args, kwargs, result)) is not None:
            self._launches += launches
        else:
            self._add_step(partial(_repeat, partial(func, *args, **kwargs), _each(result)))
        return result


def run_and_record(step: Callable[[], object]) -> None:
    """Run in-place work that a recording cannot see into, such as a collective. A replay calls it again."""
    recording = None if torch.compiler.is_compiling() else current_recording()
    if recording is None:
        step()
    else:
        recording.run_step(step)


def _is_repeatable(func: Any, args: Any) -> bool:
    if func is _aten.index.Tensor:  # only a mask makes its shape depend on the data
        return all(index is None or index.dtype in (torch.int64, torch.int32) for index in args[1])
    return func.namespace == "aten" and not _UNREPEATABLE.intersection(func.tags)


def _each(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _repeat(operator: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, new in zip(outputs, _each(operator()), strict=True):
        output.copy_(new)


def _is_view(func: Any, args: Any, result: Any) -> bool:
    if is_mutating(func) or not (args and isinstance(args[0], Tensor)):
        return False
    memory = args[0].untyped_storage().data_ptr()
    return all(isinstance(x, Tensor) and x.untyped_storage().data_ptr() == memory for x in _each(result))
