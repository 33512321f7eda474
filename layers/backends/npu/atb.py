"""ATB's private rotary operator keeps the first table that anything in the process gave it.

It never looks at that argument again, so it is used only for a table that a probe shows it to hold.
Even the probe would give our table to any library that comes later, or read past an earlier one's. So the
user has to admit the operator with `ROPEWALK_ATB=1`, and it is never used beside vLLM.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from layers.backends.npu import devices
from layers.backends.npu.rotary import deliver_parts, head_counts, pair_refusal, writable_parts
from layers.backends.ops import RotaryCall

_MOST_ROWS = 2**20  # it keeps several copies of the whole table on the device
_PROBE_ROWS = 256
_PROBE_HEADS = 8  # makes heads * channels a multiple of 16


class _Finding(NamedTuple):
    table: Tensor | None = None  # in the dtype that the operator holds it in
    rows: int = 0
    reason: str | None = None


class _Probe:
    """This records what the operator holds. Like its table, it lasts as long as the process."""

    def __init__(self, operator: Callable[..., None]) -> None:
        self.operator = operator
        self.held_rows: int | None = None
        self.findings = WeakIdKeyDictionary()

    def finding(self, cache: Tensor, dtype: torch.dtype) -> _Finding:
        by_dtype = self.findings.setdefault(cache, {})
        if dtype not in by_dtype:
            by_dtype[dtype] = self._examine(cache.detach().to(dtype))
        return by_dtype[dtype]

    def _examine(self, table: Tensor) -> _Finding:
        rows = min(len(table), self.held_rows or len(table))
        spread = torch.linspace(0, rows - 1, _PROBE_ROWS, dtype=torch.float64, device="cpu").round().long()
        try:
            # The first rows alone tell most tables apart, without reading past the end of a short one.
            holds = self._gives(table, torch.arange(min(rows, 2))) and self._gives(table, spread)
        except (OSError, RuntimeError) as error:  # no NNAL package, or a table of another shape or dtype
            return _Finding(reason=f"its probe failed: {error}")
        if not holds:
            return _Finding(reason="it holds another table, the first that this process gave it")
        self.held_rows = self.held_rows or rows
        return _Finding(table, rows)

    def _gives(self, table: Tensor, positions: Tensor) -> bool:
        """Tell whether the operator holds `table`. Rotating the pair (1, 0) reads out cos and sin exactly."""
        size, positions = table.shape[1], positions.to(table.device)
        query = table.new_zeros(len(positions), _PROBE_HEADS, size)
        query[..., : size // 2] = 1
        self.operator(positions, query.flatten(1), query.flatten(1).clone(), size, table, True)
        return torch.equal(query[:, 0], table[positions])


@functools.cache
def _probe_of(operator: Callable[..., None]) -> _Probe:
    return _Probe(operator)


def _finding(call: RotaryCall) -> _Finding:
    assert call.table is not None
    return _probe_of(devices.library()._npu_rotary_embedding).finding(
        call.table.cos_sin_cache, call.query.dtype
    )


def refusal(call: RotaryCall) -> str | None:
    dtype, size, families = call.query.dtype, call.cos.shape[-1], ("310P", "A2", "A3", "950")
    reason = devices.refusal("_npu_rotary_embedding", families, devices.HALF_DTYPES, dtype)
    if reason := reason or pair_refusal(call):
        return reason
    if torch.compiler.is_compiling():
        return "it is never used in a graph"
    if os.environ.get("ROPEWALK_ATB") != "1":
        return "it would keep our table for every library in this process; ROPEWALK_ATB=1 admits it"
    if "vllm" in sys.modules:
        return "this process has loaded vLLM, which may give it a table of its own"
    if call.table is None or call.positions is None:
        return "it looks rows up itself, and this call's are already gathered"
    if not call.covered:
        return "checking positions that are on the device would wait for it"
    if not call.table.scaling.is_steady(None):
        return "the frequencies change with the length"
    query_heads, key_heads = head_counts(call)
    if query_heads % key_heads or key_heads * size % 16:
        return f"{query_heads} heads must be a multiple of {key_heads}, and {key_heads} * {size} of 16"
    if call.table.dtype not in (dtype, torch.float32, torch.float64):
        return f"cos_sin_cache is {call.table.dtype}, but the query is {dtype}"
    if call.table.full_length() > _MOST_ROWS:
        return f"it would have to hold {call.table.full_length():,} rows, past our limit of {_MOST_ROWS:,}"
    finding, highest = _finding(call), int(call.positions.max())
    if finding.reason is None and highest >= finding.rows:
        return f"position {highest} is past the {finding.rows} rows that it holds"
    return finding.reason


def rotate(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    assert call.positions is not None
    query, key = writable_parts(call)  # contiguous: it would corrupt a strided view
    batch, tokens, _, size = query.shape
    positions = call.positions.expand(batch, tokens).flatten().contiguous().to(query.device)
    flat = [part.view(batch * tokens, -1) for part in (query, key)]
    devices.library()._npu_rotary_embedding(
        positions, *flat, size, _finding(call).table, not call.interleaved
    )
    return deliver_parts(call, [query, key])
