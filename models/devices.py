"""Turns a device's name into a device that exists."""

import importlib

import torch


def available_device(name: str | torch.device | None) -> torch.device:
    try:
        if str(name).startswith("npu"):
            importlib.import_module("torch_npu")  # torch learns of the device type from this import
        device = torch.device("cpu" if name is None else name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).split("\n")[0][:200]
        raise ValueError(f"the device {name!r} is not available: {cause}") from error
