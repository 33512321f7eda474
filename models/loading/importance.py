"""Estimates from the weights alone, with no text to run, where rounding does the most harm.

A few channels of a trained model's hidden states are tens of times as large as the others, and so are the
errors that rounding their columns causes. Training leaves those columns of `v_proj` small, so that the
values are not swamped, which gives the channels away.

A few MLPs also write activations of thousands at the first token, and others take them away again. Their
inner channels are then so large that the rounding errors of `down_proj` swamp that token's hidden state. The
outliers among its weights give such an MLP away.
"""

import heapq
import re
from collections.abc import Mapping
from functools import cached_property

from torch import Tensor

from layers.quantization.quantize import column_sizes
from models.loading.lora_updates import Update
from models.loading.quantized import Packed

_READS_HIDDEN = re.compile(r"(.*\.layers\.\d+\.)(self_attn\.[qk]|mlp\.(?:.*\.)?(?:gate|up))_proj\.weight")
_DOWN = re.compile(r".*\.layers\.\d+\.mlp\.down_proj\.weight")
_LAYERS_PER_FRAGILE = 8
# These powers of the ratio of sizes best predict the squared inputs of SmolLM2's layers.
_ATTENTION_POWER, _MLP_POWER = 4, 2
_LARGEST_RATIO = 8  # a column may also be small because its channel is unused


class Importance:
    """Weighs the columns of the matrices in `tensors`, as they are once `updates` are merged."""

    def __init__(self, tensors: Mapping[str, Tensor | Packed], updates: Mapping[str, Update]) -> None:
        self._tensors, self._updates = tensors, updates
        self._ratios: dict[str, Tensor] = {}

    def of(self, name: str) -> Tensor | float:
        """Return the cost of an error in each column, or 1 if nothing is known about the matrix's inputs."""
        match = _READS_HIDDEN.fullmatch(name)
        if match is None or (values := f"{match[1]}self_attn.v_proj.weight") not in self._tensors:
            return 1
        if values not in self._ratios:
            self._ratios[values] = self._smallness(values)
        return self._ratios[values] ** (_ATTENTION_POWER if match[2].startswith("self_attn") else _MLP_POWER)

    @cached_property
    def fragile(self) -> frozenset[str]:
        """Name the eighth of the dense MLPs' down projections whose largest weight stands out most."""
        names = sorted(filter(_DOWN.fullmatch, self._tensors))
        count = len(names) // _LAYERS_PER_FRAGILE
        return frozenset(heapq.nlargest(count, names, key=self._crest_factor))

    def _crest_factor(self, name: str) -> float:
        sizes, peaks = self._column_sizes(name)
        return float((peaks.max() / sizes.square().mean().sqrt()).nan_to_num())

    def _smallness(self, name: str) -> Tensor:
        """Divide the size of the matrix's median column by that of each."""
        sizes, _ = self._column_sizes(name)
        return (sizes.median() / sizes).nan_to_num(nan=1).clamp(1 / _LARGEST_RATIO, _LARGEST_RATIO)

    def _column_sizes(self, name: str) -> tuple[Tensor, Tensor]:
        stored = self._tensors[name]
        weight = stored.unpack() if isinstance(stored, Packed) else stored
        return column_sizes(self._updates[name].applied_to(weight) if name in self._updates else weight)
