"""The gated delta rule as a function, with the arguments of flash-linear-attention's."""

import torch
from torch import Tensor

from layers import backends
from layers._support import checks
from layers._support.cu_seqlens import checked_cu_seqlens
from layers.backends.ops import PlainDeltaRuleCall
from layers.blocks.buckets import Buckets
from layers.settings import flag, not_negative


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the output, shaped like `v`, and the final state or None. Each head's state M follows

        M = exp(g) * M;  M += k^T * beta * (v - k @ M);  output = scale * q @ M

    Args:
        q: `[B, T, H, K]`, as is `k`.
        v: `[B, T, HV, V]`, in the dtype of `q` and `k`. HV is a multiple of H, and neighbouring value heads
            share a query and a key.
        g: `[B, T, HV]`, the logarithm of each token's decay.
        beta: `[B, T, HV]`, the strength of each token's write.
        scale: Defaults to `K ** -0.5`.
        initial_state: `[sequences, HV, K, V]`, or None for zeros. It is not written to.
        output_final_state: Returns the state after each sequence too, in float32 or wider.
        use_qk_l2norm_in_kernel: Scales each query and key to unit length first.
        cu_seqlens: `[sequences + 1]`, the boundaries from 0 to T of the sequences in a batch of one row.
    """
    _check_operands(q, k, v, g, beta)
    flag("output_final_state", output_final_state)
    unit_length = flag("use_qk_l2norm_in_kernel", use_qk_l2norm_in_kernel)
    scale = q.shape[3] ** -0.5 if scale is None else not_negative("scale", scale)
    sequences, wide = len(q), torch.promote_types(q.dtype, torch.float32)
    if cu_seqlens is not None:
        if len(q) != 1:
            raise ValueError(f"cu_seqlens needs a batch of one row, got q of shape {list(q.shape)}")
        cu_seqlens = checked_cu_seqlens(cu_seqlens, q.shape[1])
        sequences = len(cu_seqlens) - 1
    shape = sequences, v.shape[2], q.shape[3], v.shape[3]
    if initial_state is not None:
        _check_like("initial_state", initial_state, shape, q)
        initial_state = initial_state.to(wide)

    call = PlainDeltaRuleCall(q, k, v, beta.to(wide), g.to(wide), initial_state, scale, unit_length)
    state: Tensor | None
    if v.numel() == 0:
        output = v.clone()
        state = call.strength.new_zeros(shape) if initial_state is None else initial_state.clone()
    elif cu_seqlens is None or sequences == 1:
        output, state = backends.run(call, None)
    else:
        output, state = _packed(call, cu_seqlens, shape if output_final_state else None)
    return output, state if output_final_state else None


def _packed(
    call: PlainDeltaRuleCall, cu_seqlens: Tensor, final_shape: tuple[int, ...] | None
) -> tuple[Tensor, Tensor | None]:
    """Run the sequences as padded rows. Padding has zeros for gates, so it leaves the state as it is."""
    buckets, initial, results = Buckets(cu_seqlens, None, call.value), call.state, []
    for query, key, value, strength, log_decay, own in zip(
        *map(buckets.split, call[:5]), buckets.sequences(), strict=True
    ):
        state = None if initial is None else initial[own]
        rows = PlainDeltaRuleCall(query, key, value, strength, log_decay, state, call.scale, call.unit_length)
        results.append(backends.run(rows, None))
    output = buckets.join([output for output, _ in results])
    if final_shape is None:
        return output, None
    # An empty sequence may be in no batch.
    final = call.strength.new_zeros(final_shape) if initial is None else initial
    return output, final.index_put(
        (torch.cat(buckets.sequences()),), torch.cat([state for _, state in results])
    )


def _check_operands(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> None:
    for name, x in (("q", q), ("v", v)):
        checks.float_tensor(name, x)
        if x.dim() != 4 or x.shape[2] == 0 or x.shape[3] == 0:
            raise ValueError(f"{name} must be [B, T, heads, channels], got {checks.describe(x)}")
    _check_like("k", k, q.shape, q)
    _check_like("v", v, (*q.shape[:2], *v.shape[2:]), q)
    if v.shape[2] % q.shape[2]:
        raise ValueError(f"v must have a multiple of the {q.shape[2]} heads of q, got {v.shape[2]}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    _check_like("g", g, v.shape[:3], q)
    _check_like("beta", beta, v.shape[:3], q)


def _check_like(name: str, x: Tensor, shape: tuple[int, ...], q: Tensor) -> None:
    checks.float_tensor(name, x)
    if x.shape != shape or x.device != q.device:
        raise ValueError(f"{name} must have shape {list(shape)} on {q.device}, got {checks.describe(x)}")
