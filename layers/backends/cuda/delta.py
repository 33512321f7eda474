"""The gated delta rule runs on flash-linear-attention's kernels, if `fla-core` is installed."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from layers._support.torch_state import needs_gradient, storage_refusal, without_autocast
from layers.backends.common.delta import finite
from layers.backends.cuda import devices, kernels
from layers.backends.ops import DeltaRuleCall, PlainDeltaRuleCall
from layers.backends.reference.recurrence import recur_by

_LARGEST_KEY = 256


@functools.cache
def library() -> Any:
    try:
        return importlib.import_module("fla.ops.gated_delta_rule")
    except ImportError:
        return None


def _has_wrong_backward(device: torch.device) -> bool:
    version = importlib.import_module("triton").__version__
    is_hopper = (devices.capability(device) or (0, 0))[0] == 9
    return is_hopper and torch.torch_version.TorchVersion(version) < "3.7.1"


def plain_refusal(call: PlainDeltaRuleCall) -> str | None:
    query = call.query
    if torch.compiler.is_compiling():
        return "its functions would break the graph"
    if reason := kernels.product_refusal(query) or storage_refusal(*call[:6]):
        return reason
    if query.dtype == torch.float32:
        return "it would multiply float32 as TF32"
    if call.value.numel() == 0 or query.shape[3] > _LARGEST_KEY:
        return f"it takes at least one token, with keys of up to {_LARGEST_KEY} channels"
    if library() is None:
        return "fla-core is not installed"
    if needs_gradient(*call[:6]) and _has_wrong_backward(query.device):
        return "on compute capability 9, its backward needs Triton 3.7.1"
    return None


def recur_plain(call: PlainDeltaRuleCall) -> tuple[Tensor, Tensor]:
    is_decode = call.query.shape[1] == 1 and not needs_gradient(*call[:6])
    rule = library().fused_recurrent_gated_delta_rule if is_decode else library().chunk_gated_delta_rule
    with without_autocast(call.query):
        return rule(
            *call[:3], g=finite(call.log_decay), beta=call.strength, scale=call.scale,
            initial_state=call.state, output_final_state=True, use_qk_l2norm_in_kernel=call.unit_length,
        )  # fmt: skip


def refusal(call: DeltaRuleCall) -> str | None:
    return plain_refusal(call.plain())


def recur(call: DeltaRuleCall) -> Tensor:
    return recur_by(recur_plain, call)
