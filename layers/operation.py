"""A module for one type of backend call, so that hooks and `--explain` can see the call as it is made."""

from typing import Any, ClassVar

from layers import backends
from layers._support.fast_path import replay_safe
from layers.backends.ops import Call
from layers.settings import Configured


@replay_safe
class Operation(Configured):
    _fixed: ClassVar[tuple[str, ...]] = ("title",)

    def __init__(self, title: str, backend: str | None) -> None:
        super().__init__()
        self.title, self.backend = title, backend

    def forward(self, call: Call) -> Any:
        return backends.run(call, self.backend)

    def explain(self, call: Call) -> str:
        return backends.explain(call, self.backend)

    def extra_repr(self) -> str:
        return self.title
