"""Reads GPTQ, as AutoGPTQ, optimum and GPTQModel save it.

`qweight` is `[words of columns, rows]`, `scales` is `[groups, rows]`, and `qzeros` `[groups, words of rows]`.
With `desc_act` the groups are scattered, and `g_idx` names that of each column.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from layers._support import checks
from layers.quantization.tensor import QuantizedTensor
from models.loading.key_mapping import EMBEDDING
from models.loading.quantized.bit_packing import WORDS, checked_groups, fields, from_words, words_for
from models.loading.quantized.stored_matrix import Block, Parts, Unpack, group_of, refuse_any

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Settings:
    """Holds what GPTQ and AWQ declare alike. Each of `places` is the config's block or a file beside it."""

    def __init__(self, method: str, places: tuple[Mapping[str, Any], ...], layouts: tuple[str, ...]) -> None:
        for settings in places:
            refuse_any(settings, "is_marlin_format", "rotation", "adapter")
            checks.one_of(f"{method}'s pack_dtype", settings.get("pack_dtype") or "int32", ("int32",))
        named = {str(layout).lower() for layout in _values(places, "checkpoint_format", "format", "version")}
        for layout in named:
            checks.one_of(f"{method}'s layout", layout, layouts)
        if len(named) > 1:
            raise ValueError(f"the checkpoint gives {method}'s layout as {' and as '.join(sorted(named))}")
        self.layout = next(iter(named), layouts[0])
        # GPTQModel's `dynamic` gives some modules other sizes. Their tensors' shapes tell which.
        places += tuple(own for settings in places for own in _overrides(settings.get("dynamic") or {}))
        self.bits = _values(places, "bits", "w_bit") or [None]
        self.groups = [group_of(size) for size in _values(places, "group_size", "q_group_size") or [128]]

    def take_scales(self, parts: Parts, bits: int) -> tuple[Tensor, Tensor, Block]:
        """Take the scales as `[rows, groups]`, the zeros as they are stored, and the group."""
        shapes = {block: grid[::-1] for block, grid in parts.grids(self.groups).items()}
        scales, block = parts.choose("scales", checks.FLOAT_DTYPES, shapes)
        return scales.t(), parts.take("qzeros", WORDS, (len(scales), words_for(parts.rows, bits))), block


def _values(places: tuple[Mapping[str, Any], ...], *spellings: str) -> list[Any]:
    return [settings[key] for settings in places for key in spellings if settings.get(key) is not None]


def _overrides(dynamic: object) -> list[Mapping[str, Any]]:
    if not isinstance(dynamic, dict) or not all(isinstance(own, dict) for own in dynamic.values()):
        raise ValueError(f"dynamic must map patterns of modules to their settings, got {dynamic!r}")
    return list(dynamic.values())


def has_qweight(parts: Parts) -> bool:
    if parts.dtype("qweight") and parts.name("weight") == EMBEDDING:
        raise ValueError(f"{parts.name('qweight')} is grouped across tokens, which is not supported")
    return parts.dtype("qweight") is not None


class GPTQReader:
    def __init__(self, *places: Mapping[str, Any]) -> None:
        self._settings = Settings("GPTQ", places, ("gptq", "gptq_v2"))
        self._scattered = any(_values(places, "desc_act")) and not any(_values(places, "static_groups"))
        self._symmetric = all(_values(places, "sym"))
        for bits in self._settings.bits:
            checks.one_of("GPTQ's bits", bits, (2, 3, 4, 8))

    def take(self, parts: Parts) -> Unpack | None:
        if not has_qweight(parts):
            return None
        rows, columns = parts.rows, parts.columns
        shapes = {int(bits): (words_for(columns, int(bits)), rows) for bits in self._settings.bits}
        words, bits = parts.choose("qweight", WORDS, shapes)
        scales, zeros, block = self._settings.take_scales(parts, bits)
        groups = None
        if parts.dtype("g_idx") or (self._scattered and block[1] < columns):
            stored = parts.take("g_idx", checks.INTEGER_DTYPES, (columns,))
            groups = checked_groups(parts.name("g_idx"), stored, block[1])

        def unpack() -> QuantizedTensor:
            own = self._zeros(zeros, bits, rows).t()
            self._check_layout(parts.name("qzeros"), own, bits)
            return from_words(words.t(), bits, scales, own, block, columns, groups)

        return unpack

    def _check_layout(self, name: str, zeros: Tensor, bits: int) -> None:
        """Symmetric zeros lie in the middle, so they show whether the config names the wrong layout."""
        layout = self._settings.layout
        other, error = ("gptq_v2", 1) if layout == "gptq" else ("gptq", -1)
        if self._symmetric and (zeros == 2 ** (bits - 1) + error).all():
            raise ValueError(f"{name} is in the layout {other!r}, but checkpoint_format says {layout!r}")

    def _zeros(self, words: Tensor, bits: int, rows: int) -> Tensor:
        """The first layout stores each less one. GPTQModel subtracts from whole words, so a 0 borrows."""
        if self._settings.layout == "gptq_v2":
            return fields(words, bits, rows)
        if bits == 3:
            return (fields(words, bits, rows) + 1) & 7
        return fields(words + _ONE_IN_EACH_FIELD[bits], bits, rows)
