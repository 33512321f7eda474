"""Ascend scores the experts and picks each token's best in one operator."""

from torch import Tensor

from layers._support.torch_state import PLAIN_TYPES, needs_gradient
from layers.backends.npu import devices
from layers.backends.ops import RoutingCall
from layers.backends.vendor.refusals import unknown_field_refusal

_FIELDS = "logits", "bias", "top_k", "groups", "top_groups", "normalize", "scale"
_MOST_EXPERTS, _GROUP_ALIGNMENT = 2048, 32


def _groups(call: RoutingCall) -> tuple[int, int]:
    """Return the number of groups and how many are eligible. If all are, the groups do not matter."""
    return (call.groups, call.top_groups) if call.top_groups < call.groups else (1, 1)


def refusal(call: RoutingCall) -> str | None:
    logits = call.logits
    reason = devices.refusal("npu_moe_gating_top_k", ("A2", "A3", "950"), devices.ALL_DTYPES, logits.dtype)
    if reason := reason or unknown_field_refusal(call, *_FIELDS):
        return reason
    if needs_gradient(logits):
        return "it has no backward"
    if type(logits) not in PLAIN_TYPES or logits.numel() == 0:
        return "it takes a plain tensor that is not empty"
    if call.bias is not None and not call.normalize:
        return "it always normalizes sigmoids"
    groups = _groups(call)[0]
    size = logits.shape[1] // groups
    if size <= 2 or groups * (size + -size % _GROUP_ALIGNMENT) > _MOST_EXPERTS:
        return (
            f"it takes groups of 3 or more experts, and {_MOST_EXPERTS:,} in all once each group is "
            f"rounded up to {_GROUP_ALIGNMENT}, not {groups} of {size}"
        )
    return None


def route(call: RoutingCall) -> tuple[Tensor, Tensor]:
    (groups, top_groups), sigmoid = _groups(call), int(call.bias is not None)
    weights, chosen, _ = devices.library().npu_moe_gating_top_k(
        call.logits,
        call.top_k,
        bias=None if call.bias is None else call.bias.to(call.logits.dtype),
        group_count=groups,
        k_group=top_groups,
        group_select_mode=sigmoid,  # V3 ranks a group by its best two experts
        norm_type=sigmoid,
        routed_scaling_factor=call.scale,
    )
    if call.normalize and not sigmoid:  # its own `renorm` is not in every CANN
        weights = weights * (call.scale / weights.sum(dim=1, keepdim=True))
    return weights, chosen.long()
