"""RMS normalization."""

import torch
from torch import Tensor, nn

from layers import backends
from layers.backends.calls import Normalization
from layers.fusion import transparent


@transparent
class RMSNorm(nn.Module):
    """Over the last axis. The output has the input's dtype, whatever the weight's."""

    def __init__(self, size: int, eps: float, backend: str | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.shape != (x.shape[-1],):
            raise ValueError(
                f"the norm's weight is {list(weight.shape)}, got an input of shape {list(x.shape)}"
            )
        return backends.run(Normalization(x, weight, self.eps), self.backend)
