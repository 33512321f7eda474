"""What a module asks of a backend: one checked, self-contained record per operation.

The first field of each call is a tensor on the device that the work runs on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# From this position on, a float32 product of position and frequency has lost too much of the phase.
FAR_POSITION = 2**20


class Operator(NamedTuple):
    """One way to run a call. `refusal` gives the reason why it cannot, or None if it can."""

    name: str
    refusal: Callable[[Any], str | None]
    run: Callable[[Any], Any]


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


class RotaryTable(Protocol):
    inv_freq: Tensor
    amplitude: float
    dtype: torch.dtype

    def _full_length(self) -> int: ...

    def _is_steady(self, highest: int | None) -> bool: ...

    @property
    def cos_sin_cache(self) -> Tensor: ...

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]: ...


class Rotation(NamedTuple):
    """Turns `query` and `key`, each `[*tokens, N * D]` or `[*tokens, N, D]`; gives both back.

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

    def by_head(self, operand: Tensor) -> Tensor:
        """The view `[B, S, N, D]` of an operand; flat tokens are one batch row."""
        axes = self.token_axes()
        if operand.dim() == axes + 1:
            operand = operand.unflatten(-1, (operand.shape[-1] // self.head_size, self.head_size))
        return operand if axes == 2 else operand[None]

    def rows(self) -> tuple[Tensor, Tensor]:
        """cos and sin of each token, `[B or 1, S, 1, R]`, to match `by_head`."""
        cos, sin = self.cos, self.sin
        if self.table is not None and self.positions is not None:
            cos, sin = self.table.cos_sin(self.positions)
        if cos.dim() == 2:
            cos, sin = cos[None], sin[None]
        return cos[:, :, None], sin[:, :, None]

    def deliver(self, results: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The results in the operands' shapes, and in their memory if the call is in place."""
        outputs = []
        for operand, result in zip(self.operands(), results, strict=True):
            result = result.reshape(operand.shape)
            outputs.append(operand.copy_(result) if self.inplace else result)
        return outputs[0], None if self.key is None else outputs[1]


class Kept(NamedTuple):
    """The first real tokens of each sequence, which stay visible outside the window."""

    key: Tensor  # [sequences, K, Nkv, D]
    value: Tensor
    positions: Tensor  # [sequences, K], rising; -1 once a sequence has no more real tokens


class Keys(NamedTuple):
    """Keys and values `[B, slots, Nkv, D]`. Token j of the `length` so far is in slot `j % slots`.

    `length` is a tensor in a compiled step, where it must not shape the graph. `mask` is `[B, slots]`,
    true for a real token, and `clean` promises that the other slots hold zeros.
    """

    key: Tensor
    value: Tensor
    mask: Tensor | None
    length: int | Tensor
    kept: Kept | None = None
    clean: bool = False

    def cleaned(self) -> "Keys":
        """With zeros under the mask: a weight of zero does not cancel a NaN."""
        if self.mask is None or self.clean:
            return self
        real = self.mask[:, :, None, None]
        return Keys(
            self.key.where(real, 0), self.value.where(real, 0), self.mask, self.length, self.kept, True
        )

    def slot_positions(self) -> Tensor:
        """The position held by each slot, `[B or 1, slots]`; negative for none or for padding."""
        slots = self.key.shape[1]
        last = self.length - 1
        positions = (last - (last - torch.arange(slots, device=self.key.device)) % slots)[None]
        return positions if self.mask is None else torch.where(self.mask, positions, -1)


class Attention(NamedTuple):
    """Attends `query`, `[B, Sq, N, D]`, the last Sq tokens of `keys`; gives `[B, Sq, N, Dv]`.

    `bounds` are the running totals of the sequences packed into the only batch row.
    """

    query: Tensor
    keys: Keys
    window: int | None
    causal: bool
    scale: float
    softcap: float | None
    dropout: float
    sinks: Tensor | None
    kept_query: Tensor | None
    bounds: list[int] | None

    def reach(self) -> tuple[int, int]:
        """How far back and how far ahead a query sees."""
        span = self.keys.key.shape[1] if self.window is None else self.window - 1
        return span, 0 if self.causal else span

    def needs_gradient(self) -> bool:
        return needs_gradient(self.query, self.keys.key, self.keys.value, self.sinks, self.kept_query)

    def ordered_slots(self) -> tuple[int, int] | None:
        """The first slot and the number of the keys in reach, or None if they may wrap around."""
        length, slots = self.keys.length, self.keys.key.shape[1]
        if isinstance(length, Tensor):
            return None
        first = max(0, length - self.query.shape[1] - self.reach()[0])
        start = first % slots
        return (start, length - first) if start + length - first <= slots else None

    def sequences(self) -> list[tuple[int, int, int]]:
        """For each sequence, the positions of its first key, of its first query, and of its end."""
        length = int(self.keys.length)
        bounds, first_query = self.bounds or [0, length], length - self.query.shape[1]
        return [(bounds[i], max(bounds[i], first_query), bounds[i + 1]) for i in range(len(bounds) - 1)]


class Store(NamedTuple):
    """Writes `key` and `value`, `[B, S, N, D]`, into their rings from token `start` on. S <= slots."""

    key: Tensor
    value: Tensor | None
    key_ring: Tensor
    value_ring: Tensor
    start: int | Tensor


class Normalization(NamedTuple):
    """RMS norm over the last axis, in the input's dtype."""

    input: Tensor
    weight: Tensor
    epsilon: float


class Projection(NamedTuple):
    """Applies several linear layers to one input; gives a list of outputs in the input's dtype.

    With `norm_weight` the input is RMS-normalized first. `gated` makes one output of two,
    `silu(first) * second`. `residual` is added to the only output.
    """

    input: Tensor
    weights: list[Tensor]
    biases: list[Tensor | None]
    norm_weight: Tensor | None = None
    epsilon: float = 0.0
    gated: bool = False
    residual: Tensor | None = None


Call = Rotation | Attention | Store | Normalization | Projection
Operators = dict[type, tuple[Operator, ...]]
