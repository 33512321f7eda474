"""The native choice of distant keys, and attention over a window and the chosen."""

from typing import Any

import torch
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.attention import launch
from layers.backends.cpu.native import DTYPES, address, adjacent_channels, strided
from layers.backends.ops import AttentionCall, Distant, IndexerCall, SparseAttentionCall

_IN_A_GRAPH = "a graph traces the reference"


def _laid_out(distant: Distant) -> Distant:
    keys = distant.keys
    keys = keys._replace(key=adjacent_channels(keys.key), value=adjacent_channels(keys.value))
    return Distant(keys, distant.rows.contiguous(), distant.counts.contiguous())


def _fields(distant: Distant) -> dict[str, Any]:
    keys, table = distant.keys, None if distant.keys.paging is None else distant.keys.paging.table
    return {
        "distant_dtype": DTYPES[keys.key.dtype],
        "distant_key": strided(keys.key),
        "distant_value": strided(keys.value),
        "distant_page_size": keys.key.shape[1],
        "distant_table_width": 0 if table is None else table.shape[1],
        "distant_table": address(table),
        "rows": distant.rows.data_ptr(),
        "counts": distant.counts.data_ptr(),
    }


def selection_refusal(call: IndexerCall) -> str | None:
    if torch.compiler.is_compiling():
        return _IN_A_GRAPH
    return native.refusal((call.query, call.weights, call.distant.keys.key))


def select(call: IndexerCall) -> Tensor:
    query, distant = call.query.contiguous(), _laid_out(call.distant)
    weights = None if call.weights is None else call.weights.float().contiguous()
    batch, tokens, heads, head_size = query.shape
    output = query.new_empty((batch, tokens, call.budget), dtype=torch.int32)
    native.run(native.kernels.select(
        **_fields(distant), dtype=DTYPES[query.dtype], query=query.data_ptr(), weights=address(weights),
        output=output.data_ptr(), tokens=batch * tokens, heads=heads, head_size=head_size,
        budget=call.budget, threads=torch.get_num_threads(),
    ))  # fmt: skip
    return output


def refusal(call: SparseAttentionCall) -> str | None:
    if torch.compiler.is_compiling():
        return _IN_A_GRAPH
    if call.dropout:
        return "it has no dropout"
    keys = *call.near[:2], *call.distant.keys[:2]
    if any(x.dtype != keys[0].dtype for x in keys):
        return "all keys and values must have one dtype"
    return native.refusal((call.query, *keys, call.sinks))


def attend(call: SparseAttentionCall) -> Tensor:
    query, distant = call.query, _laid_out(call.distant)
    output = query.new_empty((*query.shape[:3], call.near.value.shape[3]))
    chosen = None if call.chosen is None else call.chosen.int().contiguous()
    # The kernel walks the window itself, and shows the softmax every key at the query's own position.
    near = AttentionCall(query, call.near, 1, True, call.scale, None, 0.0, call.sinks, None, None)
    launch(
        native.kernels.attend_selected, near, output, None, **_fields(distant), window=call.window,
        chosen=address(chosen), listed=0 if chosen is None else chosen.shape[2], run=call.run,
    )  # fmt: skip
    return output
