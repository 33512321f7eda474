"""Turns a device's name into a device that exists, and puts weights there in a form that it can use."""

import ctypes
import importlib
import sys

import torch
from torch import Tensor, nn

from layers import MixtureOfExperts
from layers._support import checks
from layers.backends.npu import devices
from layers.blocks.expert_weights import stack_weights


def available_device(name: str | torch.device | None) -> torch.device:
    try:
        if str(name).startswith("npu"):
            importlib.import_module("torch_npu")  # torch learns of the device type from this import
        device = torch.device("cpu" if name is None else name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).split("\n")[0][:200]
        raise ValueError(f"the device {name!r} is not available: {cause}") from error


def _lacks(dtype: torch.dtype | None, device: torch.device, backend: str | None) -> bool:
    return dtype == torch.bfloat16 and "npu" in (device.type, backend) and devices.lacks_bfloat16()


def check_dtypes(device: torch.device, backend: str | None, **dtypes: torch.dtype | None) -> None:
    for name, dtype in dtypes.items():
        checks.optional_dtype(name, dtype)
        if _lacks(dtype, device, backend):
            raise ValueError(
                f"{name} must be float16 or float32 on an Ascend {devices.family()}, got {dtype}"
            )


def placed(tensor: Tensor, dtype: torch.dtype, device: torch.device, backend: str | None) -> Tensor:
    """Move and convert a tensor. A device without bfloat16 gets float16, and never sees bfloat16."""
    dtype = torch.float16 if _lacks(dtype, device, backend) else dtype
    return (tensor.to(dtype) if _lacks(tensor.dtype, device, backend) else tensor).to(device, dtype)


def release_freed_memory() -> None:
    """glibc keeps the gaps that conversions leave between the weights: a quarter of their size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def stack_experts(model: nn.Module, device: torch.device, backend: str | None) -> None:
    """On an accelerator, make each projection's expert weights views of one tensor."""
    if (name := backend or device.type) in ("cuda", "npu"):
        for layer in model.modules():
            if isinstance(layer, MixtureOfExperts):
                stack_weights(layer.experts, layer.hidden_size, layer.limit, name)
