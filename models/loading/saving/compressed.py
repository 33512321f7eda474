"""Writes quantized weights in the compressed-tensors layout, with the very values that they have.

`quantized/compressed_tensors.py` describes the layout, and reads it.
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from layers.quantization.formats import BITS, RUN, decode, decode_scales, pack, unpack
from layers.quantization.tensor import QuantizedTensor
from models.loading.key_mapping import EMBEDDING, HEAD
from models.loading.quantized.compressed_tensors import CompressedReader
from models.loading.quantized.stored_matrix import FP8, Parts

_FLOAT_FORMATS = {"fp4": "mxfp4-pack-quantized", "fp8": "float-quantized"}


class _Scheme(NamedTuple):
    """Describes how a matrix is stored. A side of its blocks is None where one block spans the matrix."""

    code: str
    rows: int | None
    columns: int | None
    symmetric: bool
    scattered: bool
    in_words: bool = True  # or else 8-bit integers are stored as they are

    def format(self) -> str:
        return _FLOAT_FORMATS.get(self.code, "pack-quantized" if self.in_words else "naive-quantized")

    def settings(self) -> dict[str, Any]:
        weights = {"type": "int" if "int" in self.code else "float", "num_bits": BITS[self.code]}
        weights |= {"symmetric": self.symmetric, "dynamic": False}
        if self.columns is None and self.rows in (1, None):
            return {**weights, "strategy": "channel" if self.rows else "tensor"}
        if self.rows != 1:
            return {**weights, "strategy": "block", "block_structure": [self.rows, self.columns]}
        weights |= {"scale_dtype": "torch.uint8"} if self.code == "fp4" else {}
        weights |= {"actorder": "group"} if self.scattered else {}
        return {**weights, "strategy": "group", "group_size": self.columns}


class Packer:
    """Chooses a scheme for each quantized one of `weights`, and packs one matrix at a time.

    Attributes:
        settings: Holds the `quantization_config`, or None if no weight is quantized.
    """

    def __init__(self, weights: Mapping[str, Tensor], tied: bool) -> None:
        schemes = {name: _scheme(x) for name, x in weights.items() if isinstance(x, QuantizedTensor)}
        self._schemes = _with_whole_blocks(schemes, weights)
        self._tied_embedding = None
        for name, scheme in list(self._schemes.items()):
            if name.endswith(EMBEDDING.removeprefix("model")) and scheme.code in ("int8", "fp8"):
                # transformers initializes and ties an embedding by its `weight`, which words would replace.
                self._schemes[name] = scheme._replace(in_words=False)
                if tied:
                    self._tied_embedding, self._schemes[HEAD] = name, self._schemes[name]
        groups = {
            f"group_{number}": {"targets": targets, "format": x.format(), "weights": x.settings()}
            for number, (x, targets) in enumerate(_targets(self._schemes, [*weights, HEAD]).items())
        }
        formats = {group["format"] for group in groups.values()}
        settings = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": [],
        }
        self.settings = settings if groups else None
        self._reader = CompressedReader(settings)

    def parts(self, name: str, weight: QuantizedTensor) -> dict[str, Tensor]:
        """Return the tensors that stand for one matrix, on the CPU."""
        on_cpu = weight.replaced(**{part: x.cpu() for part, x in weight.parts().items()})
        parts = {name + part: x for part, x in _parts(on_cpu, self._schemes[name]).items()}
        # The reader tells schemes apart by shapes alone. If it cannot, this is the time to learn of it.
        self._reader.take(Parts(dict(parts), name, weight.shape))
        if name == self._tied_embedding:  # transformers shares only the codes with the head
            parts |= {HEAD + part.removeprefix(name): x for part, x in parts.items() if part != name}
        return parts


def _scheme(weight: QuantizedTensor) -> _Scheme:
    size, _, scattered = _groups(weight)
    code, zeros = weight.code, weight.zeros
    if code == "int4":  # its stored codes count from -8
        low, high = (0, 0) if zeros is None else map(int, zeros.aminmax())
        fits, symmetric = low >= 0 and high <= 15, low == high == 8
    elif code == "fp4":  # only MXFP4 keeps its scales as they were stored
        fits, symmetric = weight.scales.dtype == torch.uint8 and size == RUN, True
    else:
        fits, symmetric = True, zeros is None
    columns = None if size >= weight.shape[1] and code != "fp4" else size
    rows = weight.block_rows if code == "fp8" else 1
    rows_or_all = None if 1 < len(weight) <= rows else rows
    return _Scheme(
        code if fits else "int8", rows_or_all, columns, symmetric or not fits, scattered is not None
    )


def _groups(weight: QuantizedTensor) -> tuple[int, Tensor, Tensor | None]:
    """Undo the record's padding and sorting, to give groups of equal size.

    Returns their size, the index of each into the weight's scales, and each column's group if the groups
    are scattered.
    """
    columns = weight.shape[1]
    owners, sources = (_places(weight) // weight.group).sort(stable=True)
    *counts, last = owners.unique_consecutive(return_counts=True)[1].tolist()
    size = math.gcd(*counts) or columns
    if last > size or last % RUN == 0:  # the makers' library takes no partial group
        size = math.gcd(size, last)
    in_order = bool((sources.diff() > 0).all())
    return size, owners[::size], None if in_order else sources.argsort() // size


def _places(weight: QuantizedTensor) -> Tensor:
    """Return where each column lies in a row of codes."""
    columns = weight.shape[1]
    return (
        torch.arange(columns, device="cpu")
        if weight.order is None
        else weight.order.cpu().argsort()[:columns]
    )


def _with_whole_blocks(schemes: dict[str, _Scheme], weights: Mapping[str, Tensor]) -> dict[str, _Scheme]:
    """Give a matrix that is narrower than its blocks the blocks of the others, so that few schemes remain."""
    blocked = {name: x for name, x in schemes.items() if x.rows != 1 and (x.rows or x.columns)}
    rows = max((x.rows or 0 for x in blocked.values()), default=0)
    columns = max((x.columns or 0 for x in blocked.values()), default=0)
    return schemes | {
        name: x._replace(
            rows=x.rows or max(rows, weights[name].shape[0]),
            columns=x.columns or max(columns, weights[name].shape[1]),
        )
        for name, x in blocked.items()
    }


def _targets(schemes: Mapping[str, _Scheme], all_names: list[str]) -> dict[_Scheme, list[str]]:
    """List each scheme's modules, with one pattern for those that agree in all layers and experts."""
    alike: dict[str, list[str]] = {}
    for name in all_names:
        pattern = r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in name.split(".")[:-1])
        alike.setdefault(f"re:{pattern}$", []).extend([name] if name.endswith(".weight") else [])
    targets: dict[_Scheme, dict[str, None]] = {}
    for pattern, names in alike.items():
        agree = len({schemes.get(name) for name in names}) == 1
        for name in filter(schemes.__contains__, names):
            targets.setdefault(schemes[name], {})[pattern if agree else name.removesuffix(".weight")] = None
    return {scheme: list(found) for scheme, found in targets.items()}


def _parts(weight: QuantizedTensor, scheme: _Scheme) -> dict[str, Tensor]:
    """Return the stored tensors, by what their names add to `weight`."""
    rows, columns = weight.shape
    _, kept, scattered = _groups(weight)

    def per_block(values: Tensor) -> Tensor:
        repeats = weight.block_rows if scheme.rows == 1 else 1
        return values[:, kept].repeat_interleave(repeats, dim=0)[:rows]

    codes, scales = weight.codes, per_block(weight.scales)
    if weight.order is not None:
        codes = pack(weight.code, F.pad(unpack(weight.code, codes)[:, _places(weight)], (0, -columns % RUN)))
    zeros = torch.zeros_like(scales, dtype=torch.int8) if weight.zeros is None else per_block(weight.zeros)
    if scales.dtype == torch.uint8 and scheme.code != "fp4":
        scales = decode_scales(scales).bfloat16()  # which holds every power of two that a byte can name
    if scheme.code != weight.code:
        codes, scales = _widened(weight.code, codes, scales, zeros, scheme, scattered, columns)

    parts = {"_scale": scales.view(1) if scheme.rows is scheme.columns is None else scales}
    if scattered is not None:
        parts["_g_idx"] = scattered.int()
    if scheme.code == "fp8":
        return {**parts, "": codes[:, :columns].view(FP8)}
    if scheme.code == "fp4":
        return {**parts, "_packed": codes[:, : -(-columns // 2)]}
    if not scheme.in_words:
        parts |= {} if scheme.symmetric else {"_zero_point": zeros}
        return {**parts, "": codes[:, :columns].view(torch.int8)}
    offset = 128 if scheme.code == "int8" else 0  # the layout's bytes are unsigned
    if not scheme.symmetric:
        stored = F.pad(zeros.view(torch.uint8).t() ^ offset, (0, -rows % 8))
        parts["_zero_point"] = _words(pack(scheme.code, stored), scheme.code, rows).t()
    packed = _words(codes ^ offset if offset else codes, scheme.code, columns)
    return {**parts, "_packed": packed, "_shape": torch.tensor([rows, columns], device="cpu")}


def _widened(
    code: str, codes: Tensor, scales: Tensor, zeros: Tensor, scheme: _Scheme, scattered: Tensor | None,
    columns: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Turn 4-bit codes for which the layout has no scheme into symmetric 8-bit codes of equal value."""
    values = decode(code, codes)[:, :columns]
    if code == "fp4":  # its values are multiples of a half
        values, scales = values * 2, scales.float() / 2
    else:
        natural = torch.arange(columns, device="cpu") // (scheme.columns or columns)
        values = values - zeros[:, natural if scattered is None else scattered]
    return pack("int8", F.pad(values.to(torch.int8), (0, -columns % RUN))), scales


def _words(packed: Tensor, code: str, count: int) -> Tensor:
    """View the bytes of each row's first `count` codes as int32."""
    width = -(-count * BITS[code] // 32) * 4
    return packed[:, :width].reshape(-1).view(torch.int32).view(len(packed), -1)
