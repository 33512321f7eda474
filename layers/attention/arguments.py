"""Checks of the tensors that an attention layer is called with."""

import torch
from torch import Tensor

from layers._support import checks

_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
_WIDEST_CAP = 2.0**100


def of_one_dtype(query: Tensor, **others: Tensor | None) -> list[Tensor]:
    """Return the query and the others. Only autocast may mix dtypes, and then its own is used."""
    checks.float_tensor("query", query)
    dtype, device, mixed = query.dtype, query.device, False
    for name, other in others.items():
        if isinstance(other, Tensor) and other.dtype == dtype and other.device == device:
            continue
        checks.float_tensor(name, other)
        if other.device != device or not torch.is_autocast_enabled(device.type):  # type: ignore[union-attr]
            raise ValueError(
                f"{name} must be {dtype} on {device} like the query, got {checks.describe(other)}"
            )
        mixed = True
    tensors: list[Tensor] = [query, *others.values()]  # type: ignore[list-item]
    return [x.to(torch.get_autocast_dtype(device.type)) for x in tensors] if mixed else tensors


def check_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(f"num_heads must be a multiple of num_kv_heads {kv_heads}, got {heads}")


def check_query(query: Tensor, kept_query: Tensor | None, heads: int, size: int, keep_first: int) -> None:
    shape = query.shape
    if len(shape) not in (3, 4) or shape[-2] != heads or shape[-1] != size:
        raise ValueError(
            f"query must have shape [B, S, {heads}, {size}] or [T, {heads}, {size}], got {list(shape)}"
        )
    if kept_query is not None and not keep_first:
        raise ValueError("kept_query needs keep_first above 0, got keep_first=0")
    if kept_query is not None and kept_query.shape != shape:
        raise ValueError(
            f"kept_query must have the query's shape {list(shape)}, got {list(kept_query.shape)}"
        )


def check_keys(query: Tensor, key: Tensor, value: Tensor, kv_heads: int) -> None:
    q, k, v = query.shape, key.shape, value.shape
    if len(k) != len(q) or k[-2] != kv_heads or k[-1] != q[-1] or (len(q) == 4 and k[0] != q[0]):
        wanted = ", ".join(map(str, [*q[:-3], "S", kv_heads, q[-1]]))
        raise ValueError(f"key must have shape [{wanted}], got {list(k)}")
    if v != k and (v[:-1] != k[:-1] or v[-1] == 0):
        raise ValueError(f"value must have the key's shape {list(k)} but for the head size, got {list(v)}")


def check_slopes(slopes: Tensor, heads: int, sequences: int | None = None) -> None:
    """Check ALiBi's slopes. If the number of `sequences` is given, each may have its own."""
    checks.float_tensor("alibi_slopes", slopes)
    if slopes.shape != (heads,) and slopes.shape != (sequences, heads):
        wanted = f"[{heads}]" if sequences is None else f"[{heads}] or [{sequences}, {heads}]"
        raise ValueError(f"alibi_slopes must have shape {wanted}, got {list(slopes.shape)}")


def stored_slopes(name: str, value: object) -> Tensor:
    """Copy the ALiBi slopes that a module is given, as a tensor or as numbers."""
    if isinstance(value, (list, tuple)):
        value = torch.tensor([checks.positive(name, x, or_zero=True) for x in value], device="cpu")
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.dim() != 1:
        raise ValueError(f"{name} must hold one float for each head, got {checks.describe(value)}")
    if value.is_meta:
        raise ValueError(f"{name} is not in the state dict, so it cannot be on the meta device; pass a list")
    if value.requires_grad:
        raise ValueError(f"{name} cannot learn, got a tensor that requires a gradient; detach it")
    return value.to(torch.promote_types(value.dtype, torch.float32), copy=True)


def score_settings(scale: float, softcap: float | None, dtype: torch.dtype) -> tuple[float, float | None]:
    """Return the scale and the cap as numbers that the arithmetic for inputs of `dtype` can hold."""
    if dtype != torch.float64 and scale > _LARGEST_FLOAT32:
        raise ValueError(f"scale must be at most {_LARGEST_FLOAT32:.3g} with {dtype} inputs, got {scale}")
    if dtype == torch.float64 or softcap is None:
        return scale, softcap
    # A higher cap moves no weight, and a lower one levels them just as this one does.
    return scale, None if softcap > _WIDEST_CAP else max(softcap, 1 / _WIDEST_CAP)
