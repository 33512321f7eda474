"""Replays decode steps on the CPU from a recording, for as long as nothing about the model changes.

A small model's step spends as long in Python as in its kernels. A replay fills the recording's own copies
of the step's tensors, and launches again. Only modules that are as we wrote them are ever recorded.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from layers._support.fast_path import is_as_written
from layers._support.torch_state import needs_gradient, raw_memory_refusal, readable
from layers.backends.cpu.replay.recording import Recording
from layers.cache.planned_step import StepPlan
from layers.cache.step_metadata import Deferred, StepMetadata
from layers.rotary.angles import Angles
from models.replay.guards import Guards

# Recording costs more than a step, which a very short answer would not win back. A step that cannot be
# replayed is tried ever more rarely.
_ATTEMPTS = {3 * 4**i for i in range(16)}
MOST_TOKENS = 16  # along the second axis of a replayed step; more take long enough to hide the Python
MOST_BYTES = 2**26  # of all recordings of one cache. A step that alone needs more hides the Python too


RunLayers = Callable[[Tensor, Tensor, list[Angles]], Tensor]  # of the hidden states, token ids and angles


class _Recorded(NamedTuple):
    recording: Recording
    inputs: list[Tensor]
    output: Tensor
    deferred: list[list[Deferred] | None]  # of a step that verifies; they too point into the recording


def _inputs(
    metadata: Iterable[StepMetadata], hidden: Tensor, tokens: Tensor, angles: list[Angles]
) -> list[Tensor]:
    return [hidden, tokens, *chain(*map(Angles.tensors, angles), *map(StepMetadata.tensors, metadata))]


class Replayer:
    """Belongs to one cache. A copy starts empty, since a recording holds the original's addresses."""

    def __init__(self) -> None:
        self.replays = 0
        self._forget(None)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replayer, ()

    @property
    def nbytes(self) -> int:
        """Count the bytes that the recordings keep alive."""
        return sum(each.recording.nbytes for each in self._recorded.values())

    def _forget(self, owners: object) -> None:
        self._recorded: dict[Hashable, _Recorded] = {}  # for each shape of a step, the latest used last
        self._guards: Guards | None = None
        self._steps_run: Counter[Hashable] = Counter()
        self._owners = owners

    def run(
        self,
        roots: list[nn.Module],
        plan: StepPlan,
        hidden: Tensor,
        tokens: Tensor,
        angles: list[Angles],
        run: RunLayers,
    ) -> Tensor:
        """Call `run`, which takes the step through the modules under `roots`, or replay it."""
        if hidden.shape[1] > MOST_TOKENS or not readable(hidden) or raw_memory_refusal() is not None:
            return run(hidden, tokens, angles)
        metadata = plan.metadata.values()
        inputs = _inputs(metadata, hidden, tokens, angles)
        # The first is true under a function mode too, which could change any of the step's operators.
        if torch.overrides.has_torch_function(inputs) or needs_gradient(*inputs):
            return run(hidden, tokens, angles)
        if any(own.adds_kept or own.staged for own in metadata):
            return run(hidden, tokens, angles)

        storages = plan.after.storages + plan.after.masks
        owners = roots, storages, [own.table.pages for own in metadata]
        if owners != self._owners or (self._guards is not None and not self._guards.holds()):
            self._forget(owners)
        shape = (
            torch.is_inference_mode_enabled(),  # its tensors could not be filled outside it
            *((x.shape, x.dtype) for x in inputs),
            *(
                (own.rows is None, own.paging.cu_seqlens is None, own.mask is None, own.deferred is None)
                for own in metadata
            ),
        )
        if (recorded := self._recorded.pop(shape, None)) is not None:
            self._recorded[shape] = recorded
            for held, new in zip(recorded.inputs, inputs, strict=True):
                held.copy_(new)
            recorded.recording.replay()
            for own, deferred in zip(metadata, recorded.deferred, strict=True):
                own.deferred = deferred
            self.replays += 1
            return recorded.output.clone()

        self._steps_run[shape] += 1
        if self._steps_run[shape] not in _ATTEMPTS:
            return run(hidden, tokens, angles)
        if self._guards is None:
            modules = [module for root in roots for module in root.modules()]
            if not all(map(is_as_written, modules)):
                return run(hidden, tokens, angles)
        hidden, tokens, angles = hidden.clone(), tokens.clone(), [each.cloned() for each in angles]
        for own in metadata:
            own.own_tensors()
        recording = Recording(MOST_BYTES)
        output = recording.record(lambda: run(hidden, tokens, angles))
        if recording.complete:
            self._guards = self._guards or Guards(modules, storages)
            writes = [own.deferred for own in metadata]
            self._recorded[shape] = _Recorded(
                recording, _inputs(metadata, hidden, tokens, angles), output, writes
            )
            while self.nbytes > MOST_BYTES:
                del self._recorded[next(iter(self._recorded))]
        return output.clone()
