"""This module finds the sparse attention of a transformers model, and keeps its packed documents apart."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from layers._support import checks
from layers._support.torch_state import assert_async
from layers.hf import packed_documents
from layers.hf.classes import combined, swap_class
from layers.hf.configs import IMPLEMENTATION
from layers.hf.decoder_call import document_starts
from layers.hf.indexers import IndexerAdapter
from layers.hf.sparse_attention import CompressedAdapter, CompressorAdapter, IndexedAdapter
from layers.hf.stand_ins import by_name

_INDEXED = "DeepseekV32", "AXK2", "GlmMoeDsa", "HYV4"
_GROUPED = "Qwen4Text", "Qwen4MoeText", "Qwen4ExpText"
# Each class has its adapter, and a name that its `forward` uses in the releases whose form we know.
_ADAPTERS: dict[str, tuple[type, str]] = {
    **{f"{x}Attention": (IndexedAdapter, "build_attention_mask_from_topk") for x in _INDEXED + _GROUPED},
    **{f"{x}Indexer": (IndexerAdapter, "select_indexer_tokens") for x in _INDEXED},
    **{f"{x}QSAIndexer": (IndexerAdapter, "select_compression_indices") for x in _GROUPED},
    "DeepseekV4Attention": (CompressedAdapter, "masked_fill"),
    "DeepseekV4Compressor": (CompressorAdapter, "update_compressed_states"),
    "DeepseekV4Indexer": (IndexerAdapter, "select_compression_indices"),
}
_IN_A_GRAPH = (
    "a compiled sparse model takes packed documents only as one row with cu_seq_lens_q and no mask, "
    "and DeepSeek-V4 takes none"
)


@functools.cache
def _adapter_for(cls: Any) -> type | None:
    if cls.__name__ not in _ADAPTERS or not cls.__module__.startswith("transformers.models."):
        return None
    adapter, name = _ADAPTERS[cls.__name__]
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return adapter if code is not None and name in code.co_names else None


def patch_sparse(module: Any, decoder: Any = None) -> None:
    """Patch what lies in `module`. `decoder` is the innermost model around it, which makes the masks."""
    decoder = module if isinstance(module, PreTrainedModel) else decoder
    for child in module.children():
        patch_sparse(child, decoder)
    adapter = _adapter_for(module.__class__)
    if adapter is CompressedAdapter and not isinstance(module.compressor, CompressorAdapter):
        return  # a layer with a window alone is ordinary attention
    if adapter is not None:
        swap_class(module, combined(adapter, module.__class__))
    attends = adapter in (IndexedAdapter, CompressedAdapter)
    if attends and decoder is not None and "ropewalk_packing" not in vars(decoder):
        hook = functools.partial(_separate_documents, can_pack=adapter is IndexedAdapter)
        decoder.ropewalk_packing = decoder.register_forward_pre_hook(hook, with_kwargs=True)


def unpatch_sparse(module: nn.Module) -> None:
    if hook := vars(module).pop("ropewalk_packing", None):
        hook.remove()


def _separate_documents(decoder: Any, args: Any, kwargs: dict[str, Any], can_pack: bool) -> Any:
    """Give packed documents the `cu_seq_lens_q` from which alone an indexer knows of them, or refuse them."""
    if decoder.config._attn_implementation != IMPLEMENTATION:
        return None
    arguments = by_name(decoder, args, kwargs)
    if (starts := document_starts(arguments)) is None:
        return None
    mask, name = arguments.get("attention_mask"), type(decoder).__name__
    if torch.compiler.is_compiling():
        if not (can_pack and len(starts) == 1 and mask is None and kwargs.get("cu_seq_lens_q") is not None):
            assert_async(~starts.any(), _IN_A_GRAPH)
        return None
    if not starts.any():
        # transformers reads any lengths as one row without padding.
        return args, {key: x for key, x in kwargs.items() if not key.startswith("cu_seq_lens_")}
    found = f"got {int(starts.sum()) + len(starts)} documents in {len(starts)} rows"
    if not can_pack:
        raise ValueError(f"{name} pools tokens across packed documents: expected one in each row, {found}")
    if len(starts) > 1:
        raise ValueError(f"{name} takes packed documents in a batch of one row, {found}")
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()):
        raise ValueError(f"{name} takes packed documents without padding, got a mask {checks.describe(mask)}")
    cu_seqlens = packed_documents.to_cu_seqlens(starts).int()
    return args, kwargs | {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
