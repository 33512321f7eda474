"""The graph rotary module serves `torch.compile`, `torch.export` and TorchAir."""

import threading
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import is_exporting
from layers.backends.ops import RotaryCall
from layers.rotary.arguments import check_max_seq_len, shifted_positions
from layers.rotary.base import MOST_ROWS, RotaryBase


class _PreviousRows:
    """This holds the rows that `positions=None` reuses. A copy of the module starts with none.

    Eager calls keep theirs per thread. A graph cannot, so compiled calls share the latest.
    """

    def __init__(self) -> None:
        self.latest: tuple[Tensor, Tensor] | None = None
        self.from_graph = False
        self.per_thread = threading.local()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _PreviousRows, ()

    def remember(self, rows: tuple[Tensor, Tensor]) -> None:
        self.latest, self.from_graph = rows, torch.compiler.is_compiling()
        if not torch.compiler.is_compiling():
            self.per_thread.rows = rows

    def recall(self) -> tuple[Tensor, Tensor] | None:
        if torch.compiler.is_compiling() or self.from_graph:
            return self.latest
        return getattr(self.per_thread, "rows", None)


class TorchairRotaryEmbedding(RotaryBase):
    """This rotary embedding has fixed buffers and no Python that depends on tensor values.

    It takes the arguments of `AscendRotaryEmbedding`. The table has `max_position_embeddings` rows,
    and a position outside it is computed in the graph, never clamped or wrapped.
    """

    def _set_up(self, init_cache: bool) -> None:
        self._previous = _PreviousRows()
        self._exported_rows: tuple[Tensor, Tensor] | None = None  # an export puts this back when it ends
        super()._set_up(init_cache)

    def forward(
        self,
        positions: Tensor | None,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
        is_neox_style_override: bool | None = None,
        max_seq_len: int | Tensor | None = None,
        is_prefill: bool = True,
        is_qwen_torchair: bool = False,
        *,
        inplace: bool = False,
    ) -> tuple[Tensor, Any]:
        """Rotate as `AscendRotaryEmbedding.forward` does, with three additions.

        `positions=None` reuses the rows of this thread's previous call. `max_seq_len` grows the table,
        outside graphs. `is_prefill` and `is_qwen_torchair` are there for vLLM's callers: the operator is
        chosen from the tensors themselves, so they change nothing.
        """
        call = self._plan(positions, query, key, offsets, is_neox_style_override, inplace)
        if max_seq_len is not None:
            self._grow(max_seq_len)
        if is_exporting():
            self._exported_rows = call.cos, call.sin
        else:
            self._previous.remember((call.cos, call.sin))
        return self._run(call, self.backend)

    def explain(
        self,
        positions: Tensor | None,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
        is_neox_style_override: bool | None = None,
        max_seq_len: int | Tensor | None = None,
        is_prefill: bool = True,
        is_qwen_torchair: bool = False,
        *,
        inplace: bool = False,
    ) -> str:
        """Name the operator that `forward` would use, and why each faster one is passed over."""
        call = self._plan(positions, query, key, offsets, is_neox_style_override, inplace)
        return self._explain(call)

    def _plan(
        self,
        positions: Tensor | None,
        query: Tensor,
        key: Tensor | None,
        offsets: Tensor | None,
        neox: bool | None,
        inplace: bool,
    ) -> RotaryCall:
        if positions is not None:
            positions = shifted_positions(positions, offsets, self.layout.axes)
            return self._rotation(query, key, *self._rows_for(positions, query, key), neox, inplace)
        if offsets is not None:
            raise ValueError("offsets need positions to be added to, got positions=None")
        rows = self._exported_rows if is_exporting() else self._previous.recall()
        if rows is None:
            raise ValueError(
                "positions=None reuses the rows of an earlier call with positions, but there was none "
                "(in an export, it must be in the same forward)"
            )
        return self._rotation(query, key, *rows, neox, inplace)

    def _grow(self, max_seq_len: int | Tensor) -> None:
        if torch.compiler.is_compiling():  # new buffers would need a new graph; values are right regardless
            return
        rows = check_max_seq_len(max_seq_len, MOST_ROWS)
        if rows > self.max_position_embeddings:
            self._build(rows, self._table[0].device)
            vars(self).update(max_position_embeddings=rows)
            self._forget_full_cache()

    def _initial_rows(self) -> int:
        return self.max_position_embeddings

    def _rows_at_unread(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        computed = super()._rows_at_unread(positions)
        cos, sin, _ = self._table
        if self.scaling.steady_length is not None or cos.shape[0] == 0:
            return computed
        # The table wins where it can: a graph compiler may round the trigonometry in its own way.
        rows = positions.clamp(0, cos.shape[0] - 1)
        inside = (rows == positions)[..., None]
        cos, sin = torch.embedding(cos, rows), torch.embedding(sin, rows)
        return cos.where(inside, computed[0]), sin.where(inside, computed[1])
