"""Turns checked tensors into a model's weights: dequantized, merged with an adapter, cut and converted."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from layers import checks
from models import quantized
from models.adapter import Update
from models.decoder import CausalLM
from models.devices import placed
from models.parallel import Cut
from models.reconcile import EMBEDDING, HEAD

# Rounding these few values would change a router's choice, or how long a memory lasts.
_KEPT_AS_STORED = (
    ".gate.weight", ".gate.e_score_correction_bias", ".A_log", ".dt_bias", ".sinks", ".position_bias",
    "_hc.fn", "_hc.base", "_hc.scale", ".hc_fn", ".hc_base", ".hc_scale",
)  # fmt: skip


@dataclass
class Weights:
    """All that a checkpoint says about each weight, by the model's names."""

    tensors: dict[str, Tensor]
    scales: dict[str, Tensor]
    block: tuple[int, int] | None
    updates: dict[str, Update]

    def assign_to(
        self, model: CausalLM, cuts: dict[str, Cut], dtype: torch.dtype | None, device: torch.device
    ) -> None:
        """One tensor at a time, so that a conversion never holds a second copy of the weights."""
        if model.config.tie_word_embeddings and self._head_differs():  # it stays apart, as in transformers
            model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
        loaded: dict[Tensor, Tensor] = {}  # by placeholder, so that tied weights stay one
        for name, placeholder in model.state_dict(keep_vars=True).items():
            if not placeholder.is_floating_point():
                checks.integer_tensor(name, self.tensors[name])
                loaded[placeholder] = self.tensors[name].to(device, placeholder.dtype)
            elif placeholder not in loaded:
                tensor = cuts[name](self._value(name)) if name in cuts else self._value(name)
                tensor = placed(
                    tensor.contiguous(), self._dtype(name, dtype, device), device, model.lm_head.backend
                )
                is_parameter = isinstance(placeholder, nn.Parameter)
                loaded[placeholder] = nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, loaded[placeholder])

    def _head_differs(self) -> bool:
        embedding, head = self.tensors[EMBEDDING], self.tensors[HEAD]
        adapted = EMBEDDING in self.updates or HEAD in self.updates
        return adapted or not (embedding is head or torch.equal(embedding, head))

    def _value(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        if tensor.dtype not in checks.FLOAT_DTYPES:
            tensor = quantized.dequantize(name, tensor, self.scales.get(name), self.block)
        return self.updates[name].added_to(tensor) if name in self.updates else tensor

    def _dtype(self, name: str, asked: torch.dtype | None, device: torch.device) -> torch.dtype:
        dtype = self.tensors[name].dtype
        if dtype not in checks.FLOAT_DTYPES:
            dtype = asked or self.tensors[EMBEDDING].dtype
        elif asked is not None and not name.endswith(_KEPT_AS_STORED):
            dtype = asked
        # The arithmetic is float32 then, and 16 bits would round much of a small update away.
        exact = name in self.updates and asked is None and device.type == "cpu"
        return torch.promote_types(dtype, torch.float32) if exact else dtype
