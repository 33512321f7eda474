"""Decode steps on the CPU, replayed from a recording for as long as nothing about the model changes.

A small model's step spends as long in Python as in its kernels. A replay fills the recording's own copies
of the step's tensors, and launches again. Only modules that are as we wrote them are ever recorded.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from layers._support.fast_path import is_as_written
from layers._support.torch_state import needs_gradient, raw_memory_refusal, readable
from layers.backends.cpu.replay.recording import Recording
from layers.cache.manager import Step
from layers.cache.step_metadata import Note, StepMetadata
from models.replay.guards import Snapshot

# Recording costs more than a step, which a very short answer would not win back. A step that cannot be
# replayed is tried ever more rarely.
_ATTEMPTS = {3 * 4**i for i in range(16)}
MOST_TOKENS = 16  # along the second axis of a replayed step; more take long enough to hide the Python
MOST_BYTES = 2**26  # of all recordings of one cache. A step that alone needs more hides the Python too


class Shared(Protocol):
    """What several layers of a step take beside the hidden states, such as `Angles`."""

    def tensors(self) -> tuple[Tensor, ...]: ...

    def cloned(self) -> Any: ...


RunLayers = Callable[[Tensor, list[Shared]], Tensor]


class _Recorded(NamedTuple):
    recording: Recording
    inputs: list[Tensor]
    output: Tensor
    notes: list[list[Note] | None]  # of a trial's batches; they too point into the recording


def _inputs(step: Step, hidden: Tensor, shared: list[Shared]) -> list[Tensor]:
    return [hidden, *chain(*[each.tensors() for each in shared], *map(StepMetadata.tensors, step.batches))]


class Replayer:
    """Belongs to one cache. A copy starts empty, since a recording holds the original's addresses."""

    def __init__(self) -> None:
        self.replays = 0
        self._forget(None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replayer, ()

    @property
    def nbytes(self) -> int:
        """The memory that the recordings keep alive."""
        return sum(each.recording.nbytes for each in self._recorded.values())

    def _forget(self, owners: object) -> None:
        self._recorded: dict[Hashable, _Recorded] = {}  # for each shape of a step, the latest used last
        self._snapshot: Snapshot | None = None
        self._steps_run: Counter[Hashable] = Counter()
        self._owners = owners

    def run(
        self, roots: list[nn.Module], step: Step, hidden: Tensor, shared: list[Shared], run: RunLayers
    ) -> Tensor:
        """`run(hidden, shared)`, which takes `step` through the modules under `roots`."""
        if hidden.shape[1] > MOST_TOKENS or not readable(hidden) or raw_memory_refusal() is not None:
            return run(hidden, shared)
        inputs = _inputs(step, hidden, shared)
        # The first is true under a function mode too, which could change any of the step's operators.
        if torch.overrides.has_torch_function(inputs) or needs_gradient(*inputs):
            return run(hidden, shared)
        if any(batch.adds_kept or batch.staged for batch in step.batches):
            return run(hidden, shared)

        pages = step.after.layers + step.after.masks
        owners = roots, pages, [batch.table.pages for batch in step.batches]
        if owners != self._owners or (self._snapshot is not None and not self._snapshot.holds()):
            self._forget(owners)
        form = (
            torch.is_inference_mode_enabled(),  # its tensors could not be filled outside it
            *((x.shape, x.dtype) for x in inputs),
            *(
                (b.rows is None, b.paging.cu_seqlens is None, b.mask is None, b.notes is None)
                for b in step.batches
            ),
        )
        if (recorded := self._recorded.pop(form, None)) is not None:
            self._recorded[form] = recorded
            for own, new in zip(recorded.inputs, inputs, strict=True):
                own.copy_(new)
            recorded.recording.replay()
            for batch, notes in zip(step.batches, recorded.notes, strict=True):
                batch.notes = notes
            self.replays += 1
            return recorded.output.clone()

        self._steps_run[form] += 1
        if self._steps_run[form] not in _ATTEMPTS:
            return run(hidden, shared)
        if self._snapshot is None:
            modules = [module for root in roots for module in root.modules()]
            if not all(map(is_as_written, modules)):
                return run(hidden, shared)
        hidden, shared = hidden.clone(), [each.cloned() for each in shared]
        for batch in step.batches:
            batch.own_tensors()
        recording = Recording(MOST_BYTES)
        output = recording.record(lambda: run(hidden, shared))
        if recording.complete:
            self._snapshot = self._snapshot or Snapshot(modules, pages)
            noted = [batch.notes for batch in step.batches]
            self._recorded[form] = _Recorded(recording, _inputs(step, hidden, shared), output, noted)
            while self.nbytes > MOST_BYTES:
                del self._recorded[next(iter(self._recorded))]
        return output.clone()
