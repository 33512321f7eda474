"""The calls that our attention cannot express go back to transformers' own."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from layers._support import checks
from layers._support.torch_state import constant_in_graphs, forward_hooks
from layers.hf.mask import MaskPattern

_UNDERSTOOD = {"scaling", "dropout", "softcap", "s_aux", "sliding_window", "is_causal"}


@functools.cache
def eager_function(cls: type) -> Callable[..., Any] | None:
    """Return the default function that this class passes to `AttentionInterface`, if any."""
    for base in cls.__mro__[: cls.__mro__.index(nn.Module)]:
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            names = method.__code__.co_names if inspect.isfunction(method) else ()
            for name in names if "ALL_ATTENTION_FUNCTIONS" in names else ():
                if "eager" in name and callable(method.__globals__.get(name)):
                    return method.__globals__[name]
    return None


@functools.cache
def _other_options(function: Callable[..., Any]) -> tuple[str, ...]:
    options = list(inspect.signature(function).parameters.values())[5:]
    return tuple(x.name for x in options if x.kind is not x.VAR_KEYWORD and x.name not in _UNDERSTOOD)


@constant_in_graphs
def _warn(reason: str) -> None:
    warnings.warn(f"a patched model is using transformers' own attention, because {reason}", stacklevel=1)


class Fallback:
    """This runs one module's original attention. `warned` holds the model's warnings so far."""

    def __init__(self, cls: type, implementation: str, warned: set[str]) -> None:
        self.eager = eager_function(cls) or sdpa_attention_forward
        self.implementation, self.warned = implementation, warned
        self.sdpa_options = _other_options(sdpa_attention_forward)
        self.options = (*_other_options(self.eager), *self.sdpa_options, "output_attentions")

    def options_in(self, arguments: dict[str, Any]) -> list[str]:
        """List the given arguments that only transformers implements. Both ignore all others."""
        return [x for x in self.options if arguments.get(x) is not None and arguments[x] is not False]

    def shows_weights(self, module: nn.Module) -> bool:
        """Tell whether a hook may read the attention weights. transformers' own hooks ask first."""
        hooks = forward_hooks(module) if self.implementation == "eager" else ()
        return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)

    def is_causal(self, module: nn.Module, arguments: dict[str, Any]) -> bool:
        """Tell whether no mask means causal: `eager` hides nothing, and the others ask the module."""
        causal = arguments.get("is_causal")
        return self.implementation != "eager" and (
            getattr(module, "is_causal", True) if causal is None else causal
        )

    def check_mask(self, module: nn.Module, mask: object, arguments: dict[str, Any]) -> None:
        """Refuse what a wrapper that is not patched has made for flash or flex attention."""
        if mask is None:
            usable = self.implementation in ("eager", "sdpa") or not self.is_causal(module, arguments)
        else:
            usable = isinstance(mask, Tensor) and (mask.dim() > 2 or self.implementation in ("eager", "sdpa"))
        if not usable:
            raise ValueError(
                f"a patched model cannot take a mask made for {self.implementation} "
                f"({checks.describe(mask)}); pass a [B, S] or 4-D mask, and patch the outermost model"
            )

    def attend(
        self,
        reason: str,
        module: nn.Module,
        tensors: tuple[Tensor, Tensor, Tensor],
        mask: MaskPattern | Tensor | None,
        visible: Tensor | None,
        arguments: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        """Warn and attend. `visible`, `[B, 1, S, S]`, keeps packed documents apart on top of `mask`."""
        if torch.compiler.is_compiling():
            _warn(reason)  # while it traces
        elif reason not in self.warned:
            self.warned.add(reason)
            _warn(reason)
        eager = (
            self.implementation == "eager"
            or arguments.get("softcap") is not None
            or arguments.get("s_aux") is not None
            or any(name not in self.sdpa_options for name in self.options_in(arguments))
        )
        query, key, _ = tensors
        dense = mask.dense(additive=eager) if isinstance(mask, MaskPattern) else mask
        if mask is None and query.shape[2] > 1 and self.is_causal(module, arguments):
            dense = query.new_ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).tril()
        if dense is None:
            dense, visible = visible, None
        if dense is not None:
            dense = dense.to(query.device)
            # Booleans that were meant for SDPA, or that `visible` joins, become numbers.
            if dense.dtype == torch.bool and (
                visible is not None or (eager and self.implementation != "eager")
            ):
                dense = query.new_zeros(()).where(dense, torch.finfo(query.dtype).min)
            if visible is not None:
                dense = dense.where(visible, torch.finfo(dense.dtype).min)
        return (self.eager if eager else sdpa_attention_forward)(module, *tensors, dense, **arguments)
