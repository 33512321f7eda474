"""Stands in for a transformers model's `rotary_emb`, giving our table's rows in the form it expects."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from layers.rotary.eager import AscendRotaryEmbedding

Form = Callable[[Tensor, Tensor, torch.dtype], Any]


def full_width(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (cos, sin) if cos.dtype == dtype else (cos.to(dtype), sin.to(dtype))


def half_width(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return full_width(cos.chunk(2, dim=-1)[0], sin.chunk(2, dim=-1)[0], dtype)


def complex_numbers(cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.complex(*half_width(cos, sin, torch.float32))


class RotaryAdapter(nn.Module):
    """Keeps the original as a child, so that it follows the model's moves until `unpatch`."""

    def __init__(self, original: nn.Module, config: Any, form: Form) -> None:
        super().__init__()
        self.original, self.form = original, form
        nested = [
            name for name in getattr(config, "layer_types", None) or () if name in config.rope_parameters
        ]
        # A plain dict hides the growing tables from wrappers that broadcast or cast a model's buffers.
        self.tables = {
            layer_type: AscendRotaryEmbedding.from_config(config, layer_type=layer_type).eval()
            for layer_type in set(nested) or [None]
        }
        for layer_type, table in self.tables.items():
            pairs = len(original.get_buffer("inv_freq" if layer_type is None else f"{layer_type}_inv_freq"))
            if 2 * pairs != table.rotary_dim:
                raise ValueError(
                    f"the model turns {2 * pairs} channels, but its config says {table.rotary_dim}"
                )

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        table = self.tables[layer_type]
        if table.cos.device != x.device:
            table.to_empty(device=x.device)
        try:
            cos, sin = table.cos_sin(position_ids)
        except ValueError:
            # transformers takes negative positions, which `mask.cumsum(-1) - 1` gives to left padding.
            cos, sin = table.cos_sin(position_ids.abs())
            sin = sin * position_ids.sign()[..., None]
        return self.form(cos, sin, x.dtype)
