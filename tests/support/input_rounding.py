"""Oracles in float64 for the CPU's integer products, written from the rounding that the manual states."""

import torch
import torch.nn.functional as F

from layers.backends.cpu import native
from tests.support.oracles import exact


def rounds_to_int8():
    return native.kernels.instruction_set() != "portable"


def rounds_to_int16(weight=None, many=True):
    """Say whether `many` rows, or few, are rounded for this weight, or for floats at the precision "high"."""
    is_symmetric = getattr(weight, "code", None) == "int8" and weight.zeros is None
    if native.kernels.instruction_set() == "neon_dot":
        return is_symmetric
    return native.kernels.instruction_set().startswith("avx") and (many or is_symmetric)


def _over_blocks(reduce, x, size):
    """Give each column the result for its block of `size` columns."""
    blocks = F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    return reduce(blocks, dim=-1, keepdim=True).expand_as(blocks).flatten(-2)[..., : x.shape[-1]]


def in_int8(x):
    """Round each 32 columns to 127 steps of their peak. Also give the step where float32 may break a tie."""
    step = _over_blocks(torch.amax, x.abs(), 32).clamp(min=1e-300) / 127
    steps = x / step
    return steps.round() * step, step * ((steps - steps.round()).abs() > 0.5 - 1e-4)


def int16_error(x):
    """Half a step, where each 256 columns have a norm of 46,000 steps and a peak of at most 32,639."""
    norm, peak = _over_blocks(torch.linalg.vector_norm, x, 256), _over_blocks(torch.amax, x.abs(), 256)
    return torch.maximum(norm / 46000, peak / 32639) / 2


def product(x, weight, values, *, high=False, many=None):
    """Give `x @ values.T` as the kernel in use should round it, and how far each result may lie from that."""
    x, code, order = exact(x), getattr(weight, "code", None), getattr(weight, "order", None)
    if order is not None:  # Blocks follow the order of the codes.
        x, values = (F.pad(each, (0, 1))[..., order] for each in (x, values))
    error = torch.zeros_like(x)
    if code in ("int4", "fp4") and rounds_to_int8():
        x, error = in_int8(x)
    elif (code or high) and rounds_to_int16(weight, len(x) > 16 if many is None else many):
        error = int16_error(x)
        if code != "int8":
            return x @ values.mT, error @ values.abs().mT + (x.abs() + error) @ int16_error(values).mT
    return x @ values.mT, error @ values.abs().mT


def gated(gate, up):
    """Give `silu(gate) * up` of two results of `product`. The slope of silu stays below 1.1."""
    (gate, gate_error), (up, up_error) = gate, up
    return F.silu(gate) * up, 1.1 * gate_error * (up.abs() + up_error) + F.silu(gate).abs() * up_error


def assert_within(actual, expected, error):
    """Allow `error`, float32 arithmetic, and one rounding to the dtype of `actual`."""
    allowed = error + 1e-5 + max(torch.finfo(actual.dtype).eps, 1e-5) * (expected.abs() + error)
    assert actual.shape == expected.shape
    excess = (exact(actual) - expected).abs() - allowed
    assert (excess <= 0).all(), f"{int((~(excess <= 0)).sum())} results are off, by up to {excess.max():.3g}"
