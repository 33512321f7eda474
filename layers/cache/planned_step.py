"""A step of one of our own caches: its plan, and the view of that which each layer gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from torch import Tensor

from layers._support import checks
from layers._support.transfer import uploaded
from layers.backends.ops import DeltaRuleCall, History, Keys, Places
from layers.cache.active_rows import StepRows
from layers.cache.block_table import BlockTable
from layers.cache.lengths import RowLengths
from layers.cache.padded_length import PaddedLength
from layers.cache.protocol import Cache, OpenStep
from layers.cache.recurrent_state import Progress, StateStorage
from layers.cache.spec import Retention
from layers.cache.step_metadata import StepMetadata
from layers.cache.storage import Storage

# A `CacheSpec`, with the number of each storage in its place.
Names: TypeAlias = "int | Mapping[str, Names]"


class State(NamedTuple):
    """Holds all of a cache. It is replaced, never changed."""

    rows: RowLengths
    padded_length: PaddedLength
    tables: tuple[BlockTable, ...]  # one for each retention
    masks: tuple[Storage, ...]  # likewise; they are empty until a step has had a mask
    storages: tuple[Storage, ...]
    progress: tuple[Progress, ...]  # of each row's recurrent states


@dataclass
class StepPlan:
    """Holds the state after a step, and where the step's tokens go."""

    after: State
    metadata: dict[Retention, StepMetadata]  # the first is for single tokens, not groups
    rows: StepRows
    verifies: bool = False  # it has draft tokens, and is never committed whole
    positions: Tensor | None = None  # worked out on first use
    prepared: dict[int, Tensor] = field(default_factory=dict)  # by the number of a storage


class PlannedStep(OpenStep):
    """Shows a layer the storages under `names`."""

    owner: Cache

    def __init__(
        self, owner: Cache, plan: StepPlan, names: Names, commit: Callable[[], None] | None = None
    ) -> None:
        self.owner, self.plan, self._names, self._commit = owner, plan, names, commit

    def __getitem__(self, name: str) -> "PlannedStep":
        names = self._names
        if isinstance(names, int) or name not in names:
            raise ValueError(f"the cache has no storage {name!r}; take it from this layer's own new_cache()")
        return PlannedStep(self.owner, self.plan, names[name])

    def step(
        self, tokens: Tensor, mask: Tensor | None, cu_seqlens: Tensor | None, unpad: bool
    ) -> "PlannedStep":
        if mask is not None or cu_seqlens is not None:
            raise ValueError(
                "this step is planned already, by a decoder or by `stream`, "
                "and takes no key_mask, attention_mask or cu_seqlens"
            )
        step = PlannedStep(self.owner, self.plan, self._names)
        step.following = self.following
        return step

    @property
    def length(self) -> int:
        """Hooks read the cache's length before the step here."""
        return self.owner.length  # type: ignore[attr-defined]

    def append(
        self, key: Tensor, value: Tensor, retention: Retention | None = None, backend: str | None = None
    ) -> Keys:
        checks.no_gradient(key, value)
        storage = self._storage()
        if retention is None:
            backend = storage.backend
        elif retention != storage.retention:
            raise ValueError(
                "the cache was made for window={} and keep_first={}, ".format(*storage.retention)
                + "but this layer has window={} and keep_first={}".format(*retention)
            )
        return self.plan.metadata[storage.retention].append(storage, key, value, backend)

    def remember(self, recent: Tensor) -> History:
        checks.no_gradient(recent)
        storage = self._storage()
        return self.plan.metadata[storage.retention].remember(storage, recent)

    def recur(self, call: DeltaRuleCall, run: Callable[[DeltaRuleCall], Tensor]) -> Tensor:
        inputs, gates = self["inputs"].remember(call.input), self["gates"].remember(call.gates)
        storage = self["state"]._storage()
        assert isinstance(storage, StateStorage) and inputs.ring is not None and gates.ring is not None
        metadata, (_, _, heads, value_size) = self.plan.metadata[storage.retention], call.output_shape()
        states = storage.hold(call.gates, (heads, call.key_size, value_size), metadata.table)
        stored = call._replace(rings=(inputs.ring, gates.ring), states=states)

        def advance(metadata: StepMetadata, x: Tensor, gates: Tensor) -> Tensor:
            return run(stored._replace(input=x, gates=gates, paging=metadata.paging, spans=metadata.spans))

        metadata.defer(advance, call.input, call.gates)  # a state that took in a rejected token is of no use
        return advance(metadata, call.input, call.gates)

    def rows(self) -> int:
        return self._metadata(None).paging.lengths.shape[0]

    def has_tokens(self) -> bool:
        return bool(self._storage().stored)

    def positions(self, tokens: Tensor) -> Tensor:
        plan = self.plan
        if plan.positions is None:
            plan.positions = plan.rows.positions()
        return plan.positions

    def places(self, tokens: Tensor, rate: int | None = None) -> Places:
        return self._metadata(rate).places()

    def last_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """A step of packed rows gives one token of each, unless `count` is 0."""
        cu_seqlens = self._metadata(None).paging.cu_seqlens
        if cu_seqlens is None or count == 0 or self.padding is not OpenStep.padding:
            return hidden[:, -count:]
        return hidden[0, cu_seqlens[1:] - 1, None]

    def for_graph(self, tokens: Tensor) -> "PlannedStep":
        """Return the step with its positions ready on the device of `tokens`, as the input of a graph."""
        step = self.step(tokens, None, None, False)
        step.plan = replace(self.plan, positions=uploaded(self.positions(tokens), tokens.device))
        return step

    def prepare(self, result: Tensor) -> None:
        """Keep a `result` for this storage's layer, which would have to wait for the host to get it."""
        self.plan.prepared[self._number()] = result

    def prepared(self) -> Tensor | None:
        return self.plan.prepared.get(self._number())

    def _metadata(self, rate: int | None) -> StepMetadata:
        return [own for retention, own in self.plan.metadata.items() if retention.rate == rate][0]  # noqa: RUF015

    def _storage(self) -> Storage:
        return self.plan.after.storages[self._number()]

    def _number(self) -> int:
        if not isinstance(self._names, int):
            raise ValueError("the cache was made for another layer; take it from this one's own new_cache()")
        return self._names
