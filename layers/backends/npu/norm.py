"""Ascend computes the RMS norm in one operator."""

from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES
from layers.backends.npu import devices
from layers.backends.ops import NormCall
from layers.backends.vendor.refusals import unknown_field_refusal


def refusal(call: NormCall) -> str | None:
    reason = devices.refusal(
        "npu_rms_norm", ("910", "310P", "A2", "A3", "950"), devices.ALL_DTYPES, call.input.dtype
    )
    if reason := reason or unknown_field_refusal(call, "input", "weight", "epsilon"):
        return reason
    if type(call.input) not in PLAIN_TYPES or type(call.weight) not in PLAIN_TYPES:
        return "it takes plain tensors only"
    if not 2 <= call.input.dim() <= 8 or call.input.numel() == 0:
        return "it takes from 2 to 8 axes, none of them empty"
    return None


def normalize(call: NormCall) -> Tensor:
    return devices.library().npu_rms_norm(call.input, call.weight.to(call.input.dtype), call.epsilon)[0]
