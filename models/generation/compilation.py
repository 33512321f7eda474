"""A decode step as one graph. It is planned and committed outside, so the graph holds the layers alone."""

import dataclasses
import importlib
from typing import Any

import torch
from torch import Tensor

from models.decoder import CausalLM, Planned
from models.generation.model_runner import Forward, last_logits

# Every model, batch size and cache size in the process adds graphs to the one compiled function.
_MOST_GRAPHS = 256


def compiler_options(device_type: str) -> dict[str, Any]:
    """For `torch.compile`. On an NPU, capture and replay comes first: it needs no converter per operator."""
    if device_type != "npu":
        return {"backend": "inductor"}
    importlib.import_module("torch_npu")  # it registers the one, and ships the other
    if "npugraph_ex" in torch.compiler.list_backends(exclude_tags=()):
        return {"backend": "npugraph_ex", "dynamic": False}
    torchair = importlib.import_module("torchair")
    return {"backend": torchair.get_npu_backend(compiler_config=torchair.CompilerConfig()), "dynamic": False}


def compiled_decode(device: torch.device) -> Forward:
    graph = torch.compile(last_logits, fullgraph=True, **compiler_options(device.type))

    def decode(model: CausalLM, tokens: Tensor, planned: Planned) -> Tensor:
        # Keeping a token for only some rows takes an indexed assignment, for which TorchAir has no converter.
        if any(batch.adds_kept and batch.rows is not None for batch in planned.step.batches):
            return last_logits(model, tokens, planned)
        assert planned.step.positions is not None
        step = dataclasses.replace(planned.step, positions=planned.step.positions.to(device))
        # `torch.compile` takes this as an argument only from torch 2.12.
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return graph(model, tokens, planned._replace(step=step))

    return decode
