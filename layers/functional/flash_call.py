"""The options that flash-attn's functions share become an `AttentionCall` here."""

from collections.abc import Sequence
from numbers import Integral

from torch import Tensor

from layers import backends
from layers._support import checks
from layers.attention.arguments import check_groups, check_slopes, score_settings
from layers.attention.dispatch import attend
from layers.backends.ops import NOWHERE, AttentionCall, Keys
from layers.settings import flag, not_negative, probability


def check_axes(layout: tuple[str, ...], **tensors: Tensor) -> None:
    """Check that each tensor has the axes that `layout` names, with at least one head and one channel."""
    for name, x in tensors.items():
        checks.float_tensor(name, x)
        if x.dim() != len(layout) or x.shape[-2] == 0 or x.shape[-1] == 0:
            raise ValueError(f"{name} must have shape [{', '.join(layout)}], got {list(x.shape)}")


def _windows(window_size: Sequence[int]) -> tuple[int | None, int | None]:
    """Count the keys on each side of a query, its own included. None is no limit."""
    is_pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not is_pair or not all(isinstance(side, (int, Integral)) for side in window_size):
        raise ValueError(f"window_size must be a pair of integers (left, right), got {window_size!r}")
    left, right = map(int, window_size)
    return None if left < 0 else min(left + 1, NOWHERE), None if right < 0 else min(right + 1, NOWHERE)


def call_of(
    query: Tensor, keys: Keys, sequences: int, dropout_p: float, softmax_scale: float | None, causal: bool,
    window_size: Sequence[int], softcap: float, alibi_slopes: Tensor | None, with_lse: bool,
) -> AttentionCall:  # fmt: skip
    """Check the options. Each window takes its plainest form, which the most operators accept."""
    heads, size = query.shape[2:]
    check_groups(heads, keys.key.shape[2])
    if keys.key.shape[3] != size:
        raise ValueError(f"the keys must have the query's head size {size}, got {list(keys.key.shape)}")
    window, ahead = _windows(window_size)
    # No key comes after a sequence's last query.
    causal = flag("causal", causal) or ahead == 1 or query.shape[1] == 1
    ahead = None if causal or ahead == window else ahead or NOWHERE
    scale = size**-0.5 if softmax_scale is None else not_negative("softmax_scale", softmax_scale)
    scale, cap = score_settings(scale, not_negative("softcap", softcap) or None, query.dtype)
    if alibi_slopes is not None:
        check_slopes(alibi_slopes, heads, sequences)
        alibi_slopes = alibi_slopes.detach().to(query.device)
    return AttentionCall(
        query, keys, window, causal, scale, cap, probability("dropout_p", dropout_p), None, None, None,
        alibi_slopes=alibi_slopes, window_ahead=ahead, with_lse=bool(with_lse),
    )  # fmt: skip


def run(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    """Return the output, `[B, Sq, N, Dv]`, and if the call asks for it the log-sum-exp, `[B, N, Sq]`."""
    result = attend(backends.run, call, None)
    # Code written for flash-attn calls `view` on both.
    if not call.with_lse:
        return result.contiguous(), None
    return result[..., :-1].to(call.query.dtype).contiguous(), result[..., -1].transpose(1, 2).contiguous()
