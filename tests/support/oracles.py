"""Brute-force answers in float64 on the CPU. They share no code with the library."""

import torch


def exact(tensor):
    return tensor.cpu().double()


def frequencies(rotary_dim, base=10_000.0):
    return torch.tensor(
        [base ** (-i / rotary_dim) for i in range(0, rotary_dim, 2)], dtype=torch.float64, device="cpu"
    )


def rotate(x, positions, frequencies, *, neox=True, amplitude=1.0):
    """`x` is `[*positions.shape, N, D]`. Each pair is multiplied as a complex number."""
    x, pairs = exact(x), len(frequencies)
    first = list(range(pairs)) if neox else list(range(0, 2 * pairs, 2))
    second = [i + (pairs if neox else 1) for i in first]
    turn = amplitude * torch.exp(1j * exact(positions)[..., None, None] * exact(frequencies))
    turned = torch.complex(x[..., first], x[..., second]) * turn
    result = x.clone()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def attend(
    query, key, value, window=None, *, scale=None, causal=True, softcap=None, sinks=None,
    keep_first=0, key_mask=None, cu_seqlens=None, kept_query=None, alibi_slopes=None,
):  # fmt: skip
    """One query at a time over an explicit list of keys. Tensors are `[B, S, N, D]`."""
    query, key, value = exact(query), exact(key), exact(value)
    kept_query = query if kept_query is None else exact(kept_query)
    batch, queries, heads, size = query.shape
    length = key.shape[1]
    kv_head = [h // (heads // key.shape[2]) for h in range(heads)]
    bounds = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    outputs = []
    for b in range(batch):
        is_real = [True] * length if key_mask is None else key_mask[b].tolist()
        for q in range(queries):
            i = length - queries + q
            begin, end = max(x for x in bounds if x <= max(i, 0)), min(x for x in bounds if x > max(i, 0))
            real = [j for j in range(begin, end) if is_real[j]]
            allowed = [j for j in real if j <= i or not causal]
            near = [j for j in allowed if window is None or abs(i - j) < window]
            kept = [j for j in real[:keep_first] if j in allowed and j not in near]
            scores = torch.cat(
                [
                    (key[b, js][:, kv_head] * x[b, q]).sum(dim=-1)
                    for js, x in ((near, query), (kept, kept_query))
                ]
            ) * (size**-0.5 if scale is None else scale)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            if alibi_slopes is not None:
                distances = torch.tensor([abs(i - j) for j in near + kept], device="cpu")
                scores = scores - distances[:, None] * exact(alibi_slopes)
            logits = scores if sinks is None else torch.cat((scores, exact(sinks)[None]))
            weights = logits.softmax(dim=0)[: len(scores)]
            outputs.append((weights[..., None] * value[b, near + kept][:, kv_head]).sum(dim=0))
    return torch.stack(outputs).view(batch, queries, heads, -1)


def flash_attend(
    query, key, value, *, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None,
):  # fmt: skip
    """Return the output and the `[N, Sq]` log-sum-exp of one sequence `[S, N, D]`, under a dense mask."""
    query, key, value = exact(query), exact(key), exact(value)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("ind,jnd->nij", query, key) * (softmax_scale or query.shape[2] ** -0.5)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    later = torch.arange(-len(key), 0, device="cpu") - torch.arange(-len(query), 0, device="cpu")[:, None]
    if alibi_slopes is not None:
        scores = scores - exact(alibi_slopes)[:, None, None] * later.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((later >= -left) | (left < 0)) & ((later <= right) | (right < 0))
    sees_any = visible.any(dim=1)
    scores = scores.masked_fill(~visible & sees_any[:, None], -torch.inf)
    output = torch.einsum("nij,jnd->ind", scores.softmax(dim=2) * visible, value)
    return output, scores.logsumexp(dim=2).where(sees_any, torch.inf)


def assert_matches(actual, expected, *, slack=0.0):
    """Equal but for float32 arithmetic and one rounding to the dtype of `actual`, plus `slack`."""
    rounding = max(torch.finfo(actual.dtype).eps, 1e-5)
    torch.testing.assert_close(exact(actual), exact(expected), rtol=rounding, atol=1e-5 + slack)


def phase_slack(x, positions):
    """What a float32 frequency, times a position in float32, can move a value by."""
    return 4 * 2**-24 * positions.max().item() * x.abs().max().item()


def operator_slack(backend, x):
    """Device operators round their cos, sin or softmax weights to the input's dtype."""
    rounds = backend in ("npu", "cuda") and x.dtype.itemsize == 2
    return torch.finfo(x.dtype).eps * x.abs().max().item() if rounds else 0.0


def delta_rule(query, key, value, strength, log_decay, state, scale, unit_length):
    """The gated delta rule, a token at a time. Return the output and the last state."""
    if unit_length:
        query, key = (x / (x.square().sum(dim=-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    query, key = (x.repeat_interleave(value.shape[2] // x.shape[2], dim=2) for x in (query, key))
    if state is None:
        state = value.new_zeros(len(value), *key.shape[2:], value.shape[3])
    outputs = [value[:, :0]]
    for t in range(value.shape[1]):
        state, k = state * log_decay[:, t, :, None, None].exp(), key[:, t, :, None]
        state = state + k.mT * strength[:, t, :, None, None] * (value[:, t, :, None] - k @ state)
        outputs.append((query[:, t, :, None] @ state).transpose(1, 2) * scale)
    return torch.cat(outputs, dim=1), state
