"""These tests compare the native MoE and head products with float64, and record a step."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import backends
from layers.backends.cpu.replay.recording import Recording
from layers.backends.ops import HeadMatrices, HeadProductCall, MoECall, RoutingCall
from tests.support.attention import DTYPES
from tests.support.kernels import (
    THREADS,
    instruction_set,  # noqa: F401
    unaligned,
)
from tests.support.oracles import assert_matches, exact

pytestmark = pytest.mark.usefixtures("instruction_set")
SIZES, ANY_DTYPE = st.sampled_from([1, 7, 16, 50, 130]), st.sampled_from(DTYPES)


def natively(call):
    assert backends.explain(call, "cpu").startswith("uses native")
    return backends.run(call, "cpu")


@settings(max_examples=30)
@given(groups=st.integers(1, 4), size=st.sampled_from([1, 2, 5, 33]), biased=st.booleans(), data=st.data())
def test_routing(groups, size, biased, data):
    top_groups = data.draw(st.integers(1, groups))
    top_k, normalize = data.draw(st.integers(1, min(8, size * top_groups))), data.draw(st.booleans())
    logits, bias = torch.randn(3, groups * size), torch.randn(groups * size) if biased else None
    weights, chosen = natively(RoutingCall(logits, bias, top_k, groups, top_groups, normalize, 1.5))
    for token, scores in enumerate(exact(logits).sigmoid() if biased else exact(logits).softmax(dim=-1)):
        merit = (scores + bias if biased else scores).tolist()
        ranked = sorted(range(len(merit)), key=lambda i, merit=merit: -merit[i])
        worth = [sum([merit[i] for i in ranked if i // size == g][: 1 + biased]) for g in range(groups)]
        best = [i for i in ranked if worth[i // size] >= sorted(worth)[-top_groups]][:top_k]
        assert chosen[token].tolist() == best
        assert_matches(weights[token], 1.5 * scores[best] / (scores[best].sum() if normalize else 1))


def test_routing_names_real_experts_whatever_the_logits():
    logits = torch.tensor([[torch.nan] * 6, [-torch.inf] * 6, [torch.inf, torch.nan, 0, 1, 2, 3]])
    _, chosen = natively(RoutingCall(logits, None, 3, 3, 2, True, 1.0))
    assert all(len(set(row) & set(range(6))) == 3 for row in chosen.tolist())


@settings(max_examples=20)
@given(tokens=st.sampled_from([1, 3, 40]), hidden=SIZES, inner=SIZES, stored=ANY_DTYPE, threads=THREADS)
def test_experts(tokens, hidden, inner, stored, threads):
    torch.set_num_threads(threads)
    x, weights, chosen = torch.randn(tokens, hidden), torch.rand(tokens, 2), torch.randint(-1, 5, (tokens, 2))
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    held = {n: [(torch.randn(shape) / shape[1] ** 0.5).to(stored) for shape in shapes] for n in (3, 0, 2)}
    held[0][0] = unaligned(held[0][0])
    truth = exact(x) * 0
    for number, matrices in held.items():
        gate, up, down = map(exact, matrices)
        share = (weights * (chosen == number)).sum(dim=1, keepdim=True)
        truth += share * ((F.silu(exact(x) @ gate.T) * (exact(x) @ up.T)) @ down.T)
    matrices = [matrix for own in held.values() for matrix in own]
    assert_matches(natively(MoECall(x, weights, chosen, list(held), matrices)), truth)


@settings(max_examples=30)
@given(
    tokens=st.sampled_from([1, 2, 19]), depth=SIZES, width=SIZES, dtype=ANY_DTYPE, stored=ANY_DTYPE,
    transposed=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_head_products(tokens, depth, width, dtype, stored, transposed, threads):
    torch.set_num_threads(threads)
    x = torch.randn(2, tokens, 3, depth + 2).to(dtype)[..., :depth]
    shape = (3, width + 1, depth) if transposed else (3, depth + 1, width)
    weight = unaligned((torch.randn(shape) / depth**0.5).to(stored))
    call = HeadProductCall(x, HeadMatrices(weight.flatten(0, 1), 1, shape[1] - 1, transposed))
    matrices = exact(weight[:, 1:].mT if transposed else weight[:, 1:])
    assert_matches(natively(call), torch.einsum("bsnk,nkm->bsnm", exact(x), matrices))


@settings(max_examples=15)
@given(size=SIZES, dtype=ANY_DTYPE)
def test_a_replay_repeats_what_pytorch_did(size, dtype):
    x, y = torch.randn(2, 2, 3, size).to(dtype)

    def step():
        joined = torch.cat((x[:, 1:] + y[:1, :1], x[:, :1] * y[:, :1, :1]), dim=1)
        total = torch.zeros_like(joined).add_(joined.flip(1))
        return joined, total, x.sigmoid(), x.mT.contiguous(), y[:, 1].float() * 2, x.max(dim=-1).values

    recording = Recording()
    results = recording.record(step)
    x.normal_(), y.normal_()
    recording.replay()
    assert recording.complete
    torch.testing.assert_close(results, step())


@pytest.mark.parametrize("work", [torch.rand_like, torch.nonzero, lambda x: x[0].item()])
def test_what_cannot_be_repeated_leaves_a_recording_incomplete(work):
    recording = Recording()
    recording.record(lambda: work(torch.ones(3)))
    assert not recording.complete
