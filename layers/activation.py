"""The activations that blocks apply between their kernels."""

from torch import Tensor

from layers import backends
from layers.backends.ops import ActivationCall


def sigmoid(x: Tensor, backend: str | None) -> Tensor:
    return backends.run(ActivationCall(x, "sigmoid"), backend)


def silu(x: Tensor, backend: str | None) -> Tensor:
    return backends.run(ActivationCall(x, "silu"), backend)


def softplus(x: Tensor, backend: str | None) -> Tensor:
    return backends.run(ActivationCall(x, "softplus"), backend)
