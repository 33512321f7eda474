"""What every operator checks first."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def require(condition, message):
    if not condition:
        raise RuntimeError(f"torch_npu stand-in: {message}")


def has_values(tensor):
    return not (torch.compiler.is_compiling() or tensor.is_meta)


class Chip:
    def __init__(self, chip, *, nnal=True):
        self.chip, self.nnal = chip, nnal
        self.last_call = None
        self.used = set()  # outside graphs

    def note(self, name):
        self.last_call = name
        if not torch.compiler.is_compiling():
            self.used.add(name)

    def enter(self, name, chips, dtypes, *tensors, backward=False):
        self.note(name)
        dtype = tensors[0].dtype
        require(self.chip in chips, f"{name} does not exist on {self.chip}")
        require(dtype in dtypes and all(x.dtype == dtype for x in tensors), f"{name}: bad dtypes")
        require(dtype != torch.bfloat16 or self.chip not in ("910", "310P"), "no bfloat16 on this chip")
        require(
            backward or not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)), "no backward"
        )
