"""Compiles a decode step. It is planned and committed outside, so the graph holds the layers alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import recompile_limit

# Every model, batch size and cache size in the process adds graphs to the one compiled function.
_MOST_GRAPHS = 256


def compiler_options(device_type: str) -> dict[str, Any]:
    """Choose the arguments of `torch.compile`. Every supported `torch_npu` registers `npugraph_ex`."""
    return {"backend": "npugraph_ex", "dynamic": False} if device_type == "npu" else {"backend": "inductor"}


def compiled_decode(step: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    graph = torch.compile(step, fullgraph=True, **compiler_options(device.type))

    def decode(*arguments: Any) -> Tensor:
        with recompile_limit(_MOST_GRAPHS):  # `torch.compile` takes this as an argument only from torch 2.12
            return graph(*arguments)

    return decode
