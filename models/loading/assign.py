"""Turns checked tensors into a model's weights: merged with an adapter, quantized, cut and converted."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.utils import logging

from layers._support import checks
from layers.indices import IndexHolder
from layers.linear import GroupedLinear, Linear
from layers.quantization.formats import BITS
from layers.quantization.quantize import rounded
from layers.quantization.tensor import QuantizedTensor, expanded
from models.decoder import CausalLM
from models.families.family import Family
from models.loading.importance import Importance
from models.loading.key_mapping import EMBEDDING, HEAD
from models.loading.layouts import TABLE
from models.loading.lora_updates import Update
from models.loading.placement import placed
from models.loading.quantized import Packed
from models.parallel import Cut

# These are the expert layer's, and each family adds its own. Rounding them would change a router's choice.
_KEEP_DTYPE = (".gate.weight", ".gate.e_score_correction_bias")
_NEVER_QUANTIZE = (".shared_expert_gate",)  # narrow layers that steer a gate hold next to no bytes
_SMALL_BYTES = 2**24


@dataclass
class Weights:
    """Holds what a checkpoint says about each weight, by the model's names, and the options of `load`."""

    tensors: dict[str, Tensor | Packed]
    updates: dict[str, Update]
    dtype: torch.dtype | None
    device: torch.device
    quantize: str | None
    family: Family
    tables_on_host: bool = True  # an n-gram table may outgrow any device, and a step reads a few of its rows

    def assign_to(self, model: CausalLM, cuts: dict[str, Cut]) -> None:
        """Assign one tensor at a time, so that a conversion never holds a second copy of the weights."""
        for path, module in model.named_modules():
            if isinstance(module, IndexHolder):
                module.check_state(self.tensors, f"{path}.")
        if model.config.tie_word_embeddings and self._head_differs():  # it stays apart, as in transformers
            model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
        placeholders = model.state_dict(keep_vars=True)
        loaded: dict[Tensor, Tensor] = {}  # by placeholder, so that tied weights stay one
        with self._progress(sum(x.numel() for x in set(placeholders.values()))) as progress:
            for name, placeholder in placeholders.items():
                path, _, attribute = name.rpartition(".")
                owner = model.get_submodule(path)
                if placeholder not in loaded:
                    loaded[placeholder] = self._load(
                        name, placeholder, owner, cuts.get(name), model.lm_head.backend
                    )
                    progress.update(placeholder.numel())
                setattr(owner, attribute, loaded[placeholder])
                if isinstance(loaded[placeholder], QuantizedTensor):
                    owner.register_state_dict_post_hook(_save_as_floats)

    def _load(
        self, name: str, placeholder: Tensor, owner: nn.Module, cut: Cut | None, backend: str | None
    ) -> Tensor:
        stored = self.tensors[name]
        tensor = stored.unpack() if isinstance(stored, Packed) else stored
        if not placeholder.is_floating_point():
            return tensor.to(self.device, placeholder.dtype)
        tensor = self._value(name, tensor, owner)
        # Cut only now, so that ranks hold the very values that one process would.
        tensor = tensor if cut is None else cut(tensor)
        dtype = self._dtype(name, isinstance(stored, Packed) or isinstance(tensor, QuantizedTensor))
        if self.tables_on_host and TABLE.fullmatch(name):
            tensor = tensor.to(dtype)
        else:
            tensor = placed(tensor.contiguous(), dtype, self.device, backend)
        return nn.Parameter(tensor, requires_grad=False) if isinstance(placeholder, nn.Parameter) else tensor

    def _head_differs(self) -> bool:
        embedding, head = self.tensors[EMBEDDING], self.tensors[HEAD]
        if self.updates.get(EMBEDDING) is not self.updates.get(HEAD):
            return True
        if isinstance(embedding, Packed) or isinstance(head, Packed):
            return embedding is not head
        return not (embedding is head or torch.equal(embedding, head))

    @cached_property
    def _importance(self) -> Importance:
        return Importance(self.tensors, self.updates)

    def _code(self, name: str) -> str | None:
        """Choose a weight's format under `quantize`. Embeddings and values lose too much in 4 bits."""
        if self.quantize is None or name.removesuffix(".weight").endswith(
            (*_NEVER_QUANTIZE, *self.family.never_quantize)
        ):
            return None
        if name in self._importance.fragile:
            return "int8" if self.quantize == "int4" else None
        return "int8" if name in (EMBEDDING, HEAD) or name.endswith(".v_proj.weight") else self.quantize

    def _value(self, name: str, tensor: Tensor, owner: nn.Module) -> Tensor:
        if tensor.dtype not in checks.FLOAT_DTYPES:
            raise ValueError(f"{name} is stored as {tensor.dtype}, but has no scales; expected floats")
        if name in self.updates:
            tensor = self.updates[name].applied_to(tensor)
        reads_codes = name.endswith(".weight") and (
            name == EMBEDDING or isinstance(owner, Linear | GroupedLinear)
        )
        code = self._code(name) if reads_codes else None
        if isinstance(tensor, QuantizedTensor) and (code is None or BITS[tensor.code] <= BITS[code]):
            return tensor if reads_codes or TABLE.fullmatch(name) else tensor.dequantize()
        if code is not None:
            return rounded(tensor, code, name, self._importance.of(name) if code == "int4" else 1)
        # A view would keep the whole file mapped, and with it every page that quantizing has read.
        is_copied = self.quantize and (tensor.nbytes < _SMALL_BYTES or name in self._importance.fragile)
        return tensor.clone() if is_copied else tensor

    def _dtype(self, name: str, quantized: bool) -> torch.dtype:
        stored = self.tensors[name]
        dtype = stored.dtype if self.dtype is None or keeps_dtype(name, self.family) else self.dtype
        # The arithmetic is float32 then. 16 bits would round scaled codes, and much of a small update away.
        exact = (quantized or name in self.updates) and self.dtype is None and self.device.type == "cpu"
        return torch.promote_types(dtype, torch.float32) if exact else dtype

    def _progress(self, weights: int) -> Any:
        """Use transformers' bar, so that its switch serves for ours. Only rank 0's terminal shows it."""
        slow = self.quantize or any(isinstance(x, Packed) for x in self.tensors.values())
        shown = slow and not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        return logging.tqdm(
            total=weights, desc=f"quantizing to {self.quantize}" if self.quantize else "unpacking",
            unit=" weights", unit_scale=True, leave=False, disable=None if shown else True,
        )  # fmt: skip


def keeps_dtype(name: str, family: Family) -> bool:
    """An n-gram table is among these because converting it would copy it. Its rows are converted on use."""
    return name.endswith((*_KEEP_DTYPE, *family.keep_dtype)) or TABLE.fullmatch(name) is not None


def _save_as_floats(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    """A state dict holds plain tensors, which any model of the same config loads."""
    for name in dict(module.named_parameters(recurse=False)):
        weight = state.get(prefix + name)
        if isinstance(weight, QuantizedTensor) and not isinstance(weight, nn.Parameter):  # unless `keep_vars`
            state[prefix + name] = expanded(weight, weight.dtype)
