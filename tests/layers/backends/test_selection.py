"""These tests compare each backend's indexer and sparse attention with dense masks in float64."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import backends
from layers.attention.sparse import distant
from layers.backends import reference
from layers.backends.ops import (
    ActivationCall,
    IndexerCall,
    Keys,
    MoECall,
    Places,
    SinkhornCall,
    SparseAttentionCall,
)
from tests.support.attention import units_slack
from tests.support.kernels import (
    ANY_DTYPE,
    SIZES,
    THREADS,
    assert_both_give,
    instruction_set,  # noqa: F401
)
from tests.support.oracles import assert_matches, exact

pytestmark = pytest.mark.usefixtures("instruction_set")


def seen_by(tokens, rate, keys):
    return distant(keys, Places.from_start(2, tokens, keys.key.device), rate)


@settings(max_examples=15)
@given(
    tokens=st.sampled_from([1, 9, 150]), heads=st.sampled_from([1, 5, 70]), size=SIZES, dtype=ANY_DTYPE,
    rate=st.integers(1, 3), budget=st.sampled_from([1, 6, 40]), weighted=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_the_best_keys_are_chosen(tokens, heads, size, rate, budget, weighted, dtype, threads):
    torch.set_num_threads(threads)
    query, key = torch.randn(2, tokens, heads, size).to(dtype), torch.randn(2, tokens, 1, size).to(dtype)
    weights = torch.randn(2, tokens, heads).to(dtype) if weighted else None
    seen, budget = seen_by(tokens, rate, Keys(key, key)), min(budget, tokens)
    scores = torch.einsum("bsnd,bkd->bsnk", exact(query), exact(key[:, :, 0])).relu()
    scores = (scores if weights is None else scores * exact(weights)[..., None]).sum(dim=2)
    scores = scores.where(torch.arange(tokens) < seen.counts[..., None], -torch.inf)
    call = IndexerCall(query, weights, seen, budget)
    assert backends.explain(call, "cpu").startswith("uses native")
    for backend in ("cpu", "reference"):  # by score, since equal ones may go either way
        chosen = backends.run(call, backend).long().sort().values
        assert ((chosen.diff() > 0) | (chosen[..., 1:] == -1)).all()
        found = scores.gather(2, chosen.clamp(min=0)).where(chosen >= 0, -torch.inf)
        torch.testing.assert_close(found.sort(descending=True).values, scores.topk(budget).values)


def test_scores_that_are_not_numbers_still_name_keys_in_sight():
    query, key = torch.full((2, 40, 2, 4), torch.nan), torch.randn(2, 40, 1, 4)
    chosen = backends.run(IndexerCall(query, None, seen_by(40, 1, Keys(key, key)), 3), "cpu")[:, 3:]
    assert (chosen >= 0).all() and (chosen <= torch.arange(3, 40)[:, None]).all()


@settings(max_examples=20)
@given(
    tokens=st.sampled_from([1, 9, 131]), group=st.sampled_from([1, 8, 70]), size=SIZES, value_size=SIZES,
    window=st.sampled_from([0, 1, 100]), rate=st.integers(1, 3), run=st.integers(1, 3),
    all_keys=st.booleans(), dtype=ANY_DTYPE, threads=THREADS,
)  # fmt: skip
def test_one_softmax_over_window_choice_and_sinks(
    tokens, group, size, value_size, window, rate, run, all_keys, dtype, threads
):
    torch.set_num_threads(threads)
    kv_heads = 1 if group > 8 else 2
    query, sinks = torch.randn(2, tokens, kv_heads * group, size).to(dtype), torch.randn(kv_heads * group)
    near, far = (
        Keys(*(torch.randn(2, tokens, kv_heads, n).to(dtype) for n in (size, value_size))) for _ in "ab"
    )
    seen, numbers = seen_by(tokens, rate, far), torch.arange(tokens)
    chosen = None if all_keys else (torch.rand(2, tokens, 60).topk(20).indices - 1).int()

    sees_far = numbers < seen.counts[..., None]
    if chosen is not None:
        sees_far &= (chosen[..., None] == numbers // run).any(dim=2)
    behind = numbers[:, None] - numbers
    visible = torch.cat((((behind >= 0) & (behind < window)).expand(2, -1, -1), sees_far), dim=-1)
    key, value = (
        exact(torch.cat(x, dim=1)).repeat_interleave(group, dim=2)
        for x in zip(near[:2], far[:2], strict=True)
    )
    logits = (torch.einsum("bsnd,bknd->bsnk", exact(query), key) * 0.2).where(visible[:, :, None], -torch.inf)
    logits = torch.cat((logits, exact(sinks)[:, None].expand(2, tokens, -1, 1)), dim=-1)
    truth = torch.einsum("bsnk,bknd->bsnd", logits.softmax(dim=-1)[..., :-1], value)
    for x in far[:2]:
        x[:, tokens // rate :] = torch.nan  # no query sees these
    call = SparseAttentionCall(query, near, window, seen, chosen, run, 0.2, 0.0, sinks)
    assert backends.explain(call, "cpu").startswith("uses native")
    assert_matches(backends.run(call, "cpu"), truth, slack=units_slack("cpu", value.to(dtype)))
    with mock.patch.object(reference.sparse_attention, "_MOST_VALUES", 2**20):  # for several blocks
        assert_matches(backends.run(call, "reference"), truth)


def test_experts_within_a_limit():
    x, (gate, up, down) = torch.randn(5, 21), (torch.randn(21, 21) / 3 for _ in range(3))
    inner = torch.nn.functional.silu((exact(x) @ exact(gate).T).clamp(max=0.7))
    truth = (inner * (exact(x) @ exact(up).T).clamp(-0.7, 0.7)) @ exact(down).T
    assert_both_give(
        MoECall(x, torch.ones(5, 1), torch.zeros(5, 1).long(), [0], [gate, up, down], 0.7), truth
    )


@pytest.mark.parametrize("function", ["sigmoid", "silu", "softplus"])
@settings(max_examples=6)
@given(size=SIZES, step=st.sampled_from([1, 2]), dtype=ANY_DTYPE, threads=THREADS)
def test_an_activation_gives_a_token_the_bits_that_it_has_alone(function, size, step, dtype, threads):
    torch.set_num_threads(threads)
    x = (12 * torch.randn(2, 83, 5, size * step)).to(dtype)[:, :, 1:4, ::step]
    assert_both_give(ActivationCall(x, function), getattr(torch.nn.functional, function)(exact(x)))
    together, *alone = (backends.run(ActivationCall(part, function), "cpu") for part in (x, *x[1]))
    assert torch.equal(together[1], torch.stack(alone))


@pytest.mark.parametrize(("tokens", "size", "rounds"), [(1, 1, 1), (19, 4, 20), (3, 5, 2)])
def test_sinkhorn(tokens, size, rounds):
    logits = 5 * torch.randn(2, tokens, size, size)
    truth = exact(logits).softmax(dim=-1) + 1e-3
    for done in range(rounds):
        truth = truth / (truth.sum(dim=-1, keepdim=True) + 1e-3) if done else truth
        truth = truth / (truth.sum(dim=-2, keepdim=True) + 1e-3)
    assert_both_give(SinkhornCall(logits, rounds, 1e-3), truth)
