"""Compiles a decode step. It is planned and committed outside, so the graph holds the layers alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import recompile_limit

# Every model, batch size and cache size in the process adds graphs to the one compiled function.
_MOST_GRAPHS = 256


def compiler_options(device_type: str) -> dict[str, Any]:
    """Choose the arguments of `torch.compile`. Every supported `torch_npu` registers `npugraph_ex`."""
    return {"backend": "npugraph_ex", "dynamic": False} if device_type == "npu" else {"backend": "inductor"}


def _as_current(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the current card, which is where `npugraph_ex` captures whatever the tensors say."""
    return torch.get_device_module(device).device(device) if device.type == "npu" else nullcontext()


def compiled_decode(step: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    graph = torch.compile(step, fullgraph=True, **compiler_options(device.type))

    def decode(*arguments: Any) -> Tensor:
        # `torch.compile` takes the limit as an argument only from torch 2.12.
        with recompile_limit(_MOST_GRAPHS), _as_current(device):
            return graph(*arguments)

    return decode
