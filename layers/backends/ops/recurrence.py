"""Layers that carry a state from token to token make these calls."""

from typing import NamedTuple

from torch import Tensor

from layers.backends.ops.attention import Paging
from layers.backends.ops.token_history import History


class ConvolutionCall(NamedTuple):
    """Convolve each channel causally with its own row of `weight`, `[C, 1, taps]`, and apply SiLU.

    The first three fields are a `History`.
    """

    input: Tensor
    ring: Tensor | None
    paging: Paging | None
    weight: Tensor
    dilation: int


class DeltaRuleCall(NamedTuple):
    """Apply the gated delta rule and return `[B, S, N, Dv]`. Each value head's state M, `[Dk, Dv]`, follows

        M = exp(g) * M;  M += k^T * strength * (v - k @ M);  output = q @ M / sqrt(Dk)

    with q and k scaled to unit length. Neighbouring value heads share a key head.

    Without `states`, rows start from zeros. With them, each of `spans` is a source slot, a target slot, a
    first position and an end: it takes one row's state over these tokens, from zeros if they are its first.
    The first pass ends at the row's length and gives the output. No target is a source.
    """

    input: Tensor  # [B, S, C]: all queries, all keys, then all values
    gates: Tensor  # [B, S, 2 * N], float32 or wider: all strengths, then each g
    key_heads: int
    key_size: int
    rings: tuple[Tensor, Tensor] | None = None  # of `input` and of `gates`
    paging: Paging | None = None
    states: Tensor | None = None  # [slots, N, Dk, Dv], contiguous, in the dtype of the gates
    spans: Tensor | None = None  # int64 [passes, R, 4], on the host

    def output_shape(self) -> tuple[int, int, int, int]:
        batch, tokens, channels = self.input.shape
        heads = self.gates.shape[2] // 2
        return batch, tokens, heads, (channels - 2 * self.key_heads * self.key_size) // heads

    def histories(self) -> tuple[History, History]:
        first, second = self.rings or (None, None)
        return History(self.input, first, self.paging), History(self.gates, second, self.paging)
