"""Several modules share these argument checks. Each error names the value and what was expected."""

import math
import sys
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor

from layers._support.torch_state import assert_async, is_transformed, needs_gradient

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def integer(name: str, value: object, least: int = 1, most: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {int(value):,}")
    return int(value)


def positive(name: str, value: object, *, or_zero: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
        if 0 < number < math.inf or (or_zero and number == 0):
            return number
    raise ValueError(
        f"{name} must be a finite number {'of at least' if or_zero else 'above'} 0, got {value!r}"
    )


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def optional_dtype(name: str, value: object) -> None:
    one_of(name, value, (None, *FLOAT_DTYPES))


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {list(value.shape)} on {value.device}"
    return type(value).__name__


def float_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOAT_DTYPES:
        raise ValueError(f"{name} must be a floating-point tensor, got {describe(value)}")


def integer_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor) or value.dtype not in INTEGER_DTYPES:
        first = f" starting with {value.flatten()[0]}" if isinstance(value, Tensor) and value.numel() else ""
        raise ValueError(f"{name} must be a tensor of integers, got {describe(value)}{first}")


def no_gradient(*inputs: Tensor | None) -> None:
    if torch.is_grad_enabled() and needs_gradient(*inputs):
        raise ValueError("a cache is for inference, but the inputs need gradients; use torch.no_grad()")


def token_mask(name: str, mask: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return `mask` as bool, true for a real token. Refuse an additive mask, whose 0 means the opposite."""
    if not isinstance(mask, Tensor) or mask.shape != shape or mask.device != device:
        raise ValueError(f"{name} must have shape {list(shape)} on {device}, got {describe(mask)}")
    if mask.dtype == torch.bool:
        return mask
    real, floats = mask.bool(), mask.is_floating_point() and mask.numel() > 0
    expected = f"{name} must hold 1 for a real token and 0 for padding"
    if torch.compiler.is_compiling():
        if floats:
            assert_async((mask == real).all() & real.any(), f"{expected}, and not be additive")
    elif is_transformed() or mask.is_meta:
        if floats:
            raise ValueError(f"{name} must be bool or integers under a transform, got {mask.dtype}")
    elif floats or mask.is_cpu:  # only floats can be additive, so only they are worth a device sync
        if (stray := mask[mask != real]).numel():
            raise ValueError(f"{expected}, got {stray[0].item()}")
        if floats and not real.any():
            raise ValueError(
                f"{expected}, got only 0.0, like an additive mask; pass bool to hide every token"
            )
    return real
