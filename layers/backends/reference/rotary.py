"""The reference rotates in float32 or wider, whatever the input's dtype."""

import torch
from torch import Tensor

from layers.backends.ops import RotaryCall


def rotate(call: RotaryCall) -> tuple[Tensor, Tensor | None]:
    cos, sin = call.rows()
    pairs = cos.shape[-1] // 2
    cos, sin = cos[..., :pairs], sin[..., :pairs]
    return call.deliver([_rotate_heads(call.by_head(x), cos, sin, call.interleaved) for x in call.operands()])


def _rotate_heads(heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    rotary_dim = 2 * cos.shape[-1]
    wide = heads[..., :rotary_dim].to(torch.promote_types(heads.dtype, torch.float32))
    x, y = (wide[..., 0::2], wide[..., 1::2]) if interleaved else wide.chunk(2, dim=-1)
    rotated = torch.stack((x * cos - y * sin, y * cos + x * sin), dim=-1 if interleaved else -2)
    rotated = rotated.flatten(-2).to(heads.dtype)
    if rotary_dim == heads.shape[-1]:
        return rotated
    return torch.cat((rotated, heads[..., rotary_dim:]), dim=-1)
