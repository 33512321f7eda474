"""These kernels choose each query's distant keys, and attend to a window and the chosen keys."""

import torch
from torch import Tensor

from layers.backends.cpu import native
from layers.backends.cpu.attention import launch
from layers.backends.cpu.native import kernels
from layers.backends.ops import AttentionCall, Distant, IndexerCall, SparseAttentionCall

_IN_A_GRAPH = "a graph traces the reference"


def _distant_arguments(distant: Distant) -> dict[str, Tensor | None]:
    paging = distant.keys.paging
    return {
        "distant_key": kernels.adjacent_channels(distant.keys.key),
        "distant_block_table": None if paging is None else paging.table,
        "rows": distant.rows.contiguous(),
        "counts": distant.counts.contiguous(),
    }


def indexer_refusal(call: IndexerCall) -> str | None:
    if torch.compiler.is_compiling():
        return _IN_A_GRAPH
    return native.refusal((call.query, call.weights, call.distant.keys.key))


def select_keys(call: IndexerCall) -> Tensor:
    query, distant = call.query.contiguous(), _distant_arguments(call.distant)
    weights = None if call.weights is None else call.weights.float().contiguous()
    batch, tokens, heads, _ = query.shape
    output = query.new_empty((batch, tokens, call.budget), dtype=torch.int32)
    native.run(kernels.select_keys(
        query=query, heads=heads, weights=weights, budget=call.budget, output=output,
        threads=torch.get_num_threads(), **distant,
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
    query, distant = call.query, _distant_arguments(call.distant)
    output = query.new_empty((*query.shape[:3], call.near.value.shape[3]))
    chosen = None if call.chosen is None else call.chosen.int().contiguous()
    # The kernel walks the window itself, and shows the softmax every key at the query's own position.
    near = AttentionCall(query, call.near, 1, True, call.scale, None, 0.0, call.sinks, None, None)
    launch(
        kernels.attend_sparse, near, output, None, **distant,
        distant_value=kernels.adjacent_channels(call.distant.keys.value), near_window=call.window,
        chosen=chosen, block_size=call.run,
    )  # fmt: skip
    return output
