"""These functions build a `QuantizedTensor` by rounding floats, from existing codes, or by slicing one."""

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from layers._support.allocation import new_result
from layers.quantization.formats import BITS, RUN, pack, unpack
from layers.quantization.tensor import QuantizedTensor, expanded

GROUPS = {"int8": 64, "int4": 32}  # the weights that share a scale: 8.25 and 4.75 bits for each
_SPACINGS = (13.5, 14.75, 16)  # steps over the range of a 4-bit group
_CHUNK = 2**18  # weights rounded at a time, which stay in the processor's cache


def rounded(
    weight: Tensor, code: str, name: str = "the weight", importance: Tensor | float = 1
) -> QuantizedTensor:
    """Quantize a matrix to `code`, a key of `GROUPS`, on its own device.

    In 4 bits, `importance`, `[columns]`, multiplies the cost of each column's squared errors.
    """
    (rows, columns), group = weight.shape, GROUPS[code]
    row_bytes, groups = _round_up(columns, RUN) * BITS[code] // 8, -(-columns // group)

    def in_groups(values: Tensor) -> Tensor:
        return F.pad(values, (0, -columns % group)).unflatten(-1, (groups, group))

    like = torch.empty(0, dtype=torch.uint8, device=weight.device)
    codes, scales = new_result(like, (rows, row_bytes)), like.new_empty((rows, groups), dtype=torch.bfloat16)
    zeros = None
    if code == "int4":
        zeros = like.new_empty((rows, groups), dtype=torch.int8)
        costs = in_groups(importance * _crest_factors(weight) ** 3)
    for chunk, values in _chunks(weight):
        if zeros is None:
            integers, scales[chunk] = _symmetric(in_groups(values))
        else:
            integers, scales[chunk], zeros[chunk] = _with_zeros(in_groups(values), costs)
        codes[chunk] = pack(code, integers.flatten(1).to(torch.int8))[:, :row_bytes]
    if not scales.isfinite().all():
        raise ValueError(f"{name} holds values that are not finite, and cannot be quantized")
    return QuantizedTensor(codes, scales, zeros, None, code, 1, group, columns, weight.dtype)


def _chunks(weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield a few rows at a time, with their values in float32."""
    for indices in torch.arange(len(weight), device=weight.device).split(max(1, _CHUNK // weight.shape[1])):
        yield (
            slice(int(indices[0]), int(indices[-1]) + 1),
            expanded(selected(weight, 0, indices), torch.float32),
        )


def column_sizes(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's root mean square and its largest magnitude."""
    sums, peaks = torch.zeros(2, weight.shape[1], dtype=torch.float32, device=weight.device)
    for _, values in _chunks(weight):
        squares = values.square()
        sums, peaks = sums + squares.sum(dim=0), peaks.maximum(squares.amax(dim=0))
    return (sums / len(weight)).sqrt(), peaks.sqrt()


def _crest_factors(weight: Tensor) -> Tensor:
    """Divide each column's peak by its root mean square.

    In a trained model, a column with a few large weights among small ones tends to read large inputs.
    """
    sizes, peaks = column_sizes(weight)
    return (peaks / sizes).nan_to_num(nan=1, posinf=1).clamp(min=1)  # squares may be zero, or overflow


def _as_stored(scales: Tensor) -> Tensor:
    """Round scales to bfloat16 before the codes are chosen, so that their few digits cost nothing."""
    return scales.bfloat16().float().clamp(min=torch.finfo(torch.bfloat16).tiny)


def _symmetric(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = _as_stored(values.abs().amax(dim=-1) / 127)
    return (values / scales[..., None]).round_().clamp_(-127, 127), scales


def _with_zeros(values: Tensor, costs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit 16 levels that about span the group and include 0, and refine the best of a few spacings.

    The fit is by least squares, weighted by `costs`, so that a level falls on the weight that matters most.
    """
    low, high = values.amin(dim=-1, keepdim=True).clamp(max=0), values.amax(dim=-1, keepdim=True).clamp(min=0)
    span = _as_stored(high - low)
    unit = values / span  # or its products would leave the range of float32
    middle, fits = (high + low) / (2 * span), []
    for levels in _SPACINGS:
        zeros = (7.5 - levels * middle).round().clamp(0, 15)
        steps = (unit * levels).round_().add_(zeros).clamp_(0, 15).sub_(zeros)
        weighted = steps * costs
        overlap = torch.linalg.vecdot(weighted, unit)[..., None]
        scales = overlap / torch.linalg.vecdot(weighted, steps)[..., None].clamp(min=1e-30)
        fits.append(torch.cat((scales * overlap, scales, zeros), dim=-1))
    best = functools.reduce(lambda a, b: a.where(a[..., :1] >= b[..., :1], b), fits)
    scales, zeros = _as_stored(best[..., 1:2] * span), best[..., 2:]
    return (values / scales).round_().add_(zeros).clamp_(0, 15), scales[..., 0], zeros[..., 0]


def from_blocks(
    code: str, packed: Tensor, scales: Tensor, zeros: Tensor | None, block: tuple[int, int], columns: int
) -> QuantizedTensor:
    """Wrap packed codes that have a scale per `block`. Repack them only if a block splits a run."""
    block_rows, group = block[0], block[1] if block[1] < columns else _round_up(columns, RUN)
    if group % RUN or columns % RUN:
        groups = torch.arange(columns, device=packed.device) // group
        return from_groups(code, unpack(code, packed)[:, :columns], scales, zeros, groups, block_rows)
    zeros = None if zeros is None else zeros.contiguous()
    return QuantizedTensor(
        packed.contiguous(), scales.contiguous(), zeros, None, code, block_rows, group, columns
    )


def from_groups(
    code: str, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor, block_rows: int = 1
) -> QuantizedTensor:
    """Pack one byte per code. `groups`, `[columns]`, gives each column's index into the scales.

    The columns are sorted by group, and padded wherever a group does not hold whole runs.
    """
    columns, (groups, sources) = len(groups), groups.sort(stable=True)
    used, counts = groups.unique_consecutive(return_counts=True)
    size = math.gcd(*counts[:-1].tolist()) or _round_up(columns, RUN)
    size = RUN if size % RUN else size
    repeats = -(-counts // size)
    padding = repeats * size - counts
    natural = torch.arange(columns, device=codes.device)
    targets = natural + (padding.cumsum(0) - padding).repeat_interleave(counts)
    order = sources.new_full((_round_up(int(targets[-1]) + 1, RUN),), columns).index_copy(0, targets, sources)
    packed = pack(code, F.pad(codes.view(torch.uint8), (0, 1)).gather(1, order.expand(len(codes), -1)))
    used = used.repeat_interleave(repeats)
    return QuantizedTensor(
        packed, scales.index_select(1, used), None if zeros is None else zeros.index_select(1, used),
        None if torch.equal(order[:columns], natural) else order, code, block_rows, size, columns,
    )  # fmt: skip


def selected(weight: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Apply `index_select` so that a quantized weight stays quantized, with the same values."""
    if not isinstance(weight, QuantizedTensor):
        return weight.index_select(axis, indices)
    if axis == 0:
        return weight.rows(indices)
    targets = indices if weight.order is None else weight.order.argsort()[indices]
    codes = unpack(weight.code, weight.codes).gather(1, targets.expand(len(weight), -1))
    part = from_groups(
        weight.code, codes, weight.scales, weight.zeros, targets // weight.group, weight.block_rows
    )
    return part.replaced(dtype=weight.dtype)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
