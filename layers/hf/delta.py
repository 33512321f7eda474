"""Qwen's delta layers run our convolution and rule, over their own weights and transformers' cache."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations import accelerate

from layers import backends
from layers._support import checks
from layers._support.torch_state import constant_in_graphs
from layers.backends.ops import ConvolutionCall, DeltaRuleCall
from layers.causal_conv import check_convolution
from layers.hf import packed_documents
from layers.hf.classes import own_class
from layers.hf.stand_ins import Adapter

Mix = Callable[..., Tensor]

# The devices on which transformers calls each package's kernels.
_KERNELS = {"fla": ("cuda", "xpu", "mlu", "npu"), "causal_conv1d": ("cuda",)}
# An offloaded convolution is loaded by its hook, which reading its weight does not run. A release that lacks
# this decorator has no layer that we adapt.
_loading: Callable[[str], Callable[[Mix], Mix]] = getattr(
    accelerate, "force_accelerate_hooks", lambda child: lambda function: function
)


class DeltaAdapter(Adapter):
    def forward(
        self, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        """Map `[B, S, hidden_size]` to the same shape. `kwargs` may have the lengths of packed documents."""
        cache = kwargs.pop("cache_params", cache)
        # A wrapper may still hold this method after `unpatch`.
        if isinstance(self, DeltaAdapter) and not _kernels_serve(hidden_states, kwargs):
            starts = _document_starts(hidden_states, kwargs)
            if (reason := _refusal(self)) is None:
                return _mix(self, hidden_states, cache, attention_mask, starts)
            if starts is not None:
                raise ValueError(f"a delta layer with {reason} cannot keep packed documents apart")
        return own_class(self).forward(self, hidden_states, cache, attention_mask, **kwargs)


class NGramAdapter(Adapter):
    """Qwen4's n-gram layer calls this method for its dilated convolution."""

    def _short_conv(self, hidden_states: Tensor, cache: Any, **kwargs: Any) -> Tensor:
        layer: Any = self
        starts = _document_starts(hidden_states, kwargs)
        if layer.conv1d.bias is None:
            return _convolve(layer, hidden_states, cache, starts, 1, layer.short_conv_state_len)
        return own_class(self)._short_conv(self, hidden_states, cache, **kwargs)


@constant_in_graphs
def _would_run(package: str, device_type: str) -> bool:
    return device_type in _KERNELS[package] and importlib.util.find_spec(package) is not None


def _kernels_serve(hidden: Tensor, kwargs: dict[str, Any]) -> bool:
    """Tell whether flash-linear-attention would run this call, and keep any documents apart."""
    if not _would_run("fla", hidden.device.type):
        return False
    given = [kwargs.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx")]
    return not any(given) or (
        all(given) and len(hidden) == 1 and _would_run("causal_conv1d", hidden.device.type)
    )


def _refusal(layer: Any) -> str | None:
    if layer.activation not in ("silu", "swish"):
        return f"the activation {layer.activation!r} instead of 'silu'"
    return None if layer.conv1d.bias is None else "a bias in its convolution"


def _document_starts(hidden: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
    lengths = packed_documents.given_lengths(kwargs)
    return (
        None if lengths is None else packed_documents.given_starts(lengths, hidden[:, None], hidden.shape[1])
    )


@_loading("conv1d")
def _mix(layer: Any, hidden: Tensor, cache: Any, mask: Tensor | None, starts: Tensor | None) -> Tensor:
    if mask is not None:
        hidden = hidden * mask[:, :, None].to(hidden.dtype)
    # The cache counts as begun once the convolution has written to it, so the state is read first.
    state = None if cache is None else cache.get_recurrent_state(layer.layer_idx, state_idx=0)
    mixed, gate, strength, dt = _project(layer, hidden)
    mixed = _convolve(layer, mixed, cache, starts, 0, layer.conv1d.kernel_size[0])
    wide = torch.promote_types(mixed.dtype, torch.float32)
    log_decay = -layer.A_log.to(wide).exp() * F.softplus(dt.to(wide) + layer.dt_bias)
    if starts is not None:
        log_decay = log_decay.masked_fill(starts[..., None], -torch.inf)
    gates = torch.cat((strength.to(wide).sigmoid(), log_decay), dim=-1)
    if state is not None:  # the cache overwrites its own, which a backward pass would need
        state = state.to(wide, copy=torch.is_grad_enabled())
    recalled = _recur(layer, mixed, gates, state, cache)
    normed = layer.norm(recalled.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(normed.reshape(*hidden.shape[:2], -1))


def _project(layer: Any, hidden: Tensor) -> list[Tensor]:
    """Return queries, keys and values side by side, the output gate, beta and the time step."""
    if hasattr(layer, "in_proj_qkv"):
        return [x(hidden) for x in (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)]
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    return [torch.cat([x.flatten(2) for x in parts[:3]], dim=-1), *parts[3:]]


def _convolve(layer: Any, x: Tensor, cache: Any, starts: Tensor | None, slot: int, kept: int) -> Tensor:
    """Convolve `[B, S, C]`. The cache holds the last `kept` inputs as the layer's state number `slot`."""
    tokens, conv = x.shape[1], layer.conv1d
    check_convolution(x, conv.weight)
    if cache is not None:
        begun = cache.get_conv_state(layer.layer_idx, state_idx=slot) is not None
        if begun and starts is not None:
            raise ValueError(
                "packed lengths cannot continue a cache: expected an empty one, got one with tokens"
            )
        joined = cache.update_conv_state(x.mT, layer.layer_idx, state_idx=slot, conv_kernel_size=kept)
        x = joined.mT[:, -(tokens + kept) :] if begun else x
    offsets = None if starts is None else packed_documents.offsets_in_documents(starts)
    output = backends.run(ConvolutionCall(x, None, None, conv.weight, conv.dilation[0], offsets), None)
    return output[:, -tokens:] if x.shape[1] > tokens else output


def _recur(layer: Any, mixed: Tensor, gates: Tensor, state: Tensor | None, cache: Any) -> Tensor:
    """Return `[B, S, N, Dv]`. A cache that may roll back gets the state after each of the last tokens."""
    call = DeltaRuleCall(mixed, gates, layer.num_k_heads, layer.head_k_dim)
    shape = call.plain().state_shape()
    if shape[1] % layer.num_k_heads or (state is not None and state.shape != shape):
        raise ValueError(
            f"expected a state of {list(shape)} over {layer.num_k_heads} key heads, "
            f"got {checks.describe(state)}"
        )
    if cache is None:
        return backends.run(call.plain(), None)[0]
    tokens, outputs, states = mixed.shape[1], [], []
    single = min(cache.get_recurrent_states_to_keep(layer.layer_idx), tokens - 1)
    sizes = [tokens - single] + [1] * single
    parts = zip(mixed.split(sizes, dim=1), gates.split(sizes, dim=1), strict=True) if single else [call[:2]]
    for x, own in parts:
        output, state = backends.run(call._replace(input=x, gates=own).plain(state), None)
        outputs.append(output)
        states.append(state)
    cache.update_recurrent_state(states if single else state, layer.layer_idx)
    return torch.cat(outputs, dim=1) if single else outputs[0]
