"""The module and the functions both hand their checked call to the backends here."""

from collections.abc import Callable
from typing import Any

import torch

from layers import backends
from layers.backends.ops import AttentionCall

Dispatch = Callable[[AttentionCall, str | None], Any]  # runs a call, or explains it


def attend(run: Dispatch, call: AttentionCall, backend: str | None) -> Any:
    """Pass the call to `run`, unless it has no queries or no keys, which no operator takes."""
    query, keys = call.query, call.keys
    if query.numel() and keys.key.numel():
        return run(call, backend)
    if run is not backends.run:
        return f"uses no operator: there are no {'keys' if query.numel() else 'queries'}"
    shape, dtype = call.result_form()
    result = query.new_zeros(shape, dtype=dtype)
    if call.with_lse:
        result[..., -1] = torch.inf
    # It is made from all three, so that a backward still reaches them.
    return result + sum(x[..., :0].sum().to(dtype) for x in (query, keys.key, keys.value))
