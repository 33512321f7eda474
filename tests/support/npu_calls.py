"""Helps to build calls for Ascend's operators, on a CPU or on the NPU of `make test-npu`."""

import torch

from layers import backends
from tests.support.weights import random_weight


def operator_of(call):
    return backends.explain(call, "npu").split("\n")[0].removeprefix("uses ")


def weight_on_device(*arguments, **form):
    """A `random_weight` on the default device, and its values on the CPU."""
    with torch.device("cpu"):
        weight, truth = random_weight(*arguments, **form)
    return weight.to(torch.get_default_device()), truth
