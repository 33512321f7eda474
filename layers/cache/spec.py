"""How a layer declares what it stores between steps."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias


class Retention(NamedTuple):
    """Says which tokens a storage holds. Storages with the same retention share one block table."""

    window: int | None = None
    keep_first: int = 0
    rate: int | None = None  # if set, there is one entry for each group of this many tokens

    def entries_for(self, tokens: int) -> int:
        """Count the entries of a row, including that of an unfinished group."""
        return tokens if self.rate is None else -(-tokens // self.rate)


class KVSpec(NamedTuple):
    """Declares keys and values in the cache's dtype, written with `append`."""

    backend: str | None
    retention: Retention = Retention()
    values_in_keys: bool = False  # the values are the leading channels of the keys, and are not stored again


class RingSpec(NamedTuple):
    """Declares a layer's inputs for the last `tokens` tokens, written with `remember` and never rounded."""

    backend: str | None
    tokens: int


class StateSpec(NamedTuple):
    """Declares a recurrent state, which is rewound from rings of `tokens` tokens."""

    backend: str | None
    tokens: int


def recurrence_spec(backend: str | None, tokens: int) -> "CacheSpec":
    """Name what `recur` stores: the state, and the recent inputs that rebuild it after a rewind."""
    ring = RingSpec(backend, tokens)
    return {"inputs": ring, "gates": ring, "state": StateSpec(backend, tokens)}


Spec = KVSpec | RingSpec | StateSpec
# A layer's storages by name. That of a submodule is nested under a name too.
CacheSpec: TypeAlias = Mapping[str, "Spec | CacheSpec"]
