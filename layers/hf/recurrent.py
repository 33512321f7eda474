"""This module finds the layers that carry a state along the tokens, and keeps packed documents apart in them.

transformers finds documents in `position_ids` for attention's mask alone. So a hook on the decoder finds them
once, and passes them to every layer in the form that a padding-free collator would.
"""

import functools
import inspect
import re
import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from layers._support.torch_state import assert_async
from layers.hf import packed_documents
from layers.hf.classes import combined, swap_class
from layers.hf.configs import config_of
from layers.hf.decoder_call import document_starts
from layers.hf.delta import DeltaAdapter, NGramAdapter
from layers.hf.stand_ins import Adapter, by_name

_DELTA = re.compile("Qwen(3Next|3_5|3_5Moe|4Text|4MoeText|4ExpText)GatedDeltaNet")
_NGRAM = re.compile("Qwen4(Moe|Exp)TextPLELayer")
_WITHOUT_CONVOLUTION = re.compile("(Lightning|Linear|Delta)Attention$|DeltaNet$")


@functools.cache
def _adapter_for(cls: Any) -> type | None:
    """Choose for one of transformers' own classes, in a release whose cache and lengths we know."""
    forward = inspect.unwrap(cls.forward)
    as_written = cls.__module__.startswith("transformers.models.") and forward.__module__ == cls.__module__
    if not (
        as_written and hasattr(Cache, "get_recurrent_states_to_keep") and hasattr(Cache, "get_conv_state")
    ):
        return None
    if _DELTA.fullmatch(cls.__name__) and {"cache", "kwargs"} <= set(inspect.signature(forward).parameters):
        return DeltaAdapter
    if _NGRAM.fullmatch(cls.__name__):  # its embedding stays as it is, and must read the documents itself
        embedding = getattr(sys.modules[cls.__module__], cls.__name__.replace("PLELayer", "NGramEmbedding"))
        codes = [x.__code__ for x in vars(embedding).values() if inspect.isfunction(x)]
        return NGramAdapter if any("seq_idx" in code.co_consts for code in codes) else None
    return None


def _is_recurrent(module: nn.Module) -> bool:
    convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
    return convolves or _WITHOUT_CONVOLUTION.search(type(module).__name__) is not None


def _own_modules(module: nn.Module) -> list[nn.Module]:
    """List what lies in `module`, but in no other model inside it."""
    children = [child for child in module.children() if not isinstance(child, PreTrainedModel)]
    return [*children, *(inner for child in children for inner in _own_modules(child))]


def patch_recurrent(model: nn.Module, config_types: Collection[type]) -> None:
    for decoder in model.modules():
        if not isinstance(decoder, PreTrainedModel) or type(config_of(decoder)) not in config_types:
            continue
        layers: list[Any] = list(filter(_is_recurrent, _own_modules(decoder)))
        for layer in layers:
            if (adapter := _adapter_for(layer.__class__)) is not None:
                swap_class(layer, combined(adapter, layer.__class__))
        if layers and "ropewalk_documents" not in vars(decoder):
            others = [type(layer) for layer in layers if not isinstance(layer, Adapter)]
            hook = _Documents(others)
            vars(decoder)["ropewalk_documents"] = decoder.register_forward_pre_hook(hook, with_kwargs=True)


def unpatch_recurrent(module: nn.Module) -> None:
    if hook := vars(module).pop("ropewalk_documents", None):
        hook.remove()


def _has_packed_kernels(cls: Any) -> bool:
    """Tell whether transformers can hand this layer's documents to the kernels of another package."""
    told = {"seq_idx", "kwargs"} & set(inspect.signature(cls.forward).parameters)
    return bool(told) and hasattr(sys.modules.get(cls.__module__), "causal_conv1d_fn")


class _Documents:
    """This is the decoder's hook. `others` are the classes of its recurrent layers that are not ours."""

    def __init__(self, others: list[type]) -> None:
        self.other = others[0].__name__ if others else None
        self.kernels = all(map(_has_packed_kernels, others))

    def __call__(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments, compiling = by_name(decoder, args, kwargs), torch.compiler.is_compiling()
        if (starts := document_starts(arguments)) is None:
            return None
        if packed_documents.given_lengths(arguments) is None and (
            arguments.get("cache") is not None if compiling else not starts.any()
        ):
            return None
        if self.other is not None:
            told = arguments.get("seq_idx") is not None and arguments.get("cu_seq_lens_q") is not None
            if starts.is_cpu or not (told and self.kernels):
                self._refuse(starts)
            return None
        added = {"seq_idx": starts.cumsum(dim=1).int()}
        if not compiling and len(starts) == 1:  # Qwen4's attention and the GPU's kernels read this form
            cu_seqlens = packed_documents.to_cu_seqlens(starts).int()
            added |= {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
        return args, kwargs | {name: x for name, x in added.items() if kwargs.get(name) is None}

    def _refuse(self, starts: Tensor) -> None:
        message = f"{self.other} would carry its state across packed documents: expected one in each row"
        if torch.compiler.is_compiling():
            assert_async(~starts.any(), message)
        elif starts.any():
            raise ValueError(f"{message}, got {int(starts.sum()) + len(starts)} in {len(starts)}")
