"""A decode step as one graph. It is planned and committed outside, so the graph holds the layers alone."""

import dataclasses
import importlib

import torch
from torch import Tensor

from models.decoder import CausalLM, Planned
from models.scheduler import Forward, last_logits

# Every model, batch size and cache size in the process adds graphs to the one compiled function.
_MOST_GRAPHS = 256


def compiled_decode(device: torch.device) -> Forward:
    backend = "inductor"
    if device.type == "npu":
        importlib.import_module("torch_npu")  # it ships TorchAir
        torchair = importlib.import_module("torchair")
        backend = torchair.get_npu_backend(compiler_config=torchair.CompilerConfig())
    graph = torch.compile(last_logits, backend=backend, fullgraph=True)

    def decode(model: CausalLM, tokens: Tensor, planned: Planned) -> Tensor:
        assert planned.step.positions is not None
        step = dataclasses.replace(planned.step, positions=planned.step.positions.to(device))
        # `torch.compile` takes this as an argument only from torch 2.12.
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            return graph(model, tokens, planned._replace(step=step))

    return decode
