"""Layers that carry a state from token to token make these calls."""

from typing import NamedTuple

from torch import Tensor

from layers._support.torch_state import readable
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
    offsets: Tensor | None = None  # int64 [B, S]: how many earlier tokens belong to each token's document


class PlainDeltaRuleCall(NamedTuple):
    """Apply the rule of `DeltaRuleCall` without a cache. Return the output and the last state.

    A `log_decay` of minus infinity clears the state, which is how a packed document begins.
    """

    query: Tensor  # [B, S, key heads, Dk]
    key: Tensor
    value: Tensor  # [B, S, N, Dv]
    strength: Tensor  # [B, S, N], float32 or wider
    log_decay: Tensor
    state: Tensor | None  # [B, N, Dk, Dv] in the dtype of the gates, or None for zeros
    scale: float  # multiplies the output
    unit_length: bool  # whether queries and keys are scaled to it

    def state_shape(self) -> tuple[int, int, int, int]:
        batch, _, heads, value_size = self.value.shape
        return batch, heads, self.key.shape[3], value_size


def are_single_tokens(spans: Tensor, tokens: int) -> bool:
    """Say whether these spans of a `DeltaRuleCall` give each row one token, with none to catch up on."""
    return tokens == 1 and all(end - begin <= 1 for *_, begin, end in spans.flatten(0, 1).tolist())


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
    spans: Tensor | None = None  # int64 [passes, R, 4]; on the host unless `are_single_tokens`

    def output_shape(self) -> tuple[int, int, int, int]:
        batch, tokens, channels = self.input.shape
        heads = self.gates.shape[2] // 2
        return batch, tokens, heads, (channels - 2 * self.key_heads * self.key_size) // heads

    def plain(self, state: Tensor | None = None) -> PlainDeltaRuleCall:
        """Return the call that takes `state` over the tokens of `input`."""
        keys, (_, _, heads, value_size) = self.key_heads * self.key_size, self.output_shape()
        query, key, value = self.input.split([keys, keys, heads * value_size], dim=-1)
        query, key = (x.unflatten(-1, (self.key_heads, -1)) for x in (query, key))
        strength, log_decay = self.gates.chunk(2, dim=-1)
        return PlainDeltaRuleCall(
            query,
            key,
            value.unflatten(-1, (heads, -1)),
            strength,
            log_decay,
            state,
            self.key_size**-0.5,
            True,
        )

    def is_decode(self) -> bool:
        """Say whether each span has at most one token, so that no more need be known about them."""
        spans = self.spans
        if spans is None or not spans.is_cpu:
            return spans is not None
        return readable(spans) and are_single_tokens(spans, self.input.shape[1])

    def histories(self) -> tuple[History, History]:
        first, second = self.rings or (None, None)
        return History(self.input, first, self.paging), History(self.gates, second, self.paging)
