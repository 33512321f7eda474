"""A rotary module makes this call."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# From this position on, a float32 product of position and frequency has lost too much of the phase.
FAR_POSITION = 2**20


class RotaryTable(Protocol):
    scaling: Any
    amplitude: float
    peak_amplitude: float
    dtype: torch.dtype

    def full_length(self) -> int: ...

    @property
    def inv_freq(self) -> Tensor: ...

    @property
    def cos_sin_cache(self) -> Tensor: ...

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]: ...


class RotaryCall(NamedTuple):
    """Rotate `query` and `key`, each `[*tokens, N * D]` or `[*tokens, N, D]`, and return both.

    `cos` and `sin` are `[*tokens, R]`, laid out `[c, c]`. With `positions`, which is `[*tokens]`, they
    are instead the rows that `table` holds, and `covered` says that every position is known to be among
    them. Tokens are `[T]` or `[B, S]`, and one row of angles may serve a whole batch.
    """

    query: Tensor
    key: Tensor | None
    head_size: int
    interleaved: bool
    inplace: bool
    cos: Tensor
    sin: Tensor
    positions: Tensor | None = None
    table: RotaryTable | None = None
    covered: bool = False

    def token_axes(self) -> int:
        return self.cos.dim() - 1 if self.positions is None else self.positions.dim()

    def operands(self) -> tuple[Tensor, ...]:
        return (self.query,) if self.key is None else (self.query, self.key)

    def heads(self, operand: Tensor) -> Tensor:
        """View an operand as `[*tokens, N, D]`."""
        if operand.dim() == self.token_axes() + 1:
            # Dynamo cannot trace the method of this name while a default device is set.
            return torch.unflatten(operand, -1, (operand.shape[-1] // self.head_size, self.head_size))
        return operand

    def by_head(self, operand: Tensor) -> Tensor:
        """View an operand as `[B, S, N, D]`. Flat tokens are one batch row."""
        heads = self.heads(operand)
        return heads if heads.dim() == 4 else heads[None]

    def rows(self) -> tuple[Tensor, Tensor]:
        """Return cos and sin of each token, `[B or 1, S, 1, R]`, to match `by_head`."""
        cos, sin = self.cos, self.sin
        if self.table is not None and self.positions is not None:
            cos, sin = self.table.cos_sin(self.positions)
        if cos.dim() == 2:
            cos, sin = cos[None], sin[None]
        return cos[:, :, None], sin[:, :, None]

    def deliver(self, results: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Return the results in the operands' shapes, and in their memory if the call is in place."""
        outputs = []
        for operand, result in zip(self.operands(), results, strict=True):
            result = result.reshape(operand.shape)
            outputs.append(operand.copy_(result) if self.inplace else result)
        return outputs[0], None if self.key is None else outputs[1]
