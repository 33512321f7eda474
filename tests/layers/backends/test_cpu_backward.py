"""The native backward of attention is tested over odd sizes, strides, threads and instruction sets."""

import pytest
import torch
from hypothesis import given, settings

from layers import SlidingWindowAttention
from tests.support.attention import DTYPES, Case, cases, heads, qkv
from tests.support.kernels import (
    THREADS,
    instruction_set,  # noqa: F401
)
from tests.support.oracles import assert_matches

pytestmark = pytest.mark.usefixtures("instruction_set")


def check(case):
    case.leaves()
    tensors, options = case.arguments()
    assert case.layer.explain(*tensors, **options) == "uses native attention"
    case.check_gradients()


@settings(max_examples=25)
@given(case=cases("cpu", longest=131), threads=THREADS)
def test_any_combination_of_options(case, threads):
    torch.set_num_threads(threads)
    check(case)


@pytest.mark.parametrize(
    ("options", "queries", "cu_seqlens"),
    [
        ({"window": None}, 390, None),
        ({"window": None, "causal": False}, 100, None),
        ({"window": 30, "keep_first": 2, "causal": False, "alibi_slopes": [0.02, 0.0]}, 600, None),
        ({"window": 193, "causal": False}, 390, [0, 3, 3, 390]),
        ({"window": 194, "softcap": 2.0}, 261, [0, 100, 390]),
        ({"window": 20, "keep_first": 200, "causal": False, "learned_sinks": True}, 390, [0, 330, 390]),
    ],
)
def test_sequences_of_several_squares(options, queries, cu_seqlens):
    torch.set_num_threads(3)
    tensors = [heads(1, queries, 2, 5), heads(1, 390, 1, 5), heads(1, 390, 1, 3)]
    call = {"key_mask": torch.rand(1, 390) < 0.9} | (
        {"cu_seqlens": torch.tensor(cu_seqlens)} if cu_seqlens else {}
    )
    check(Case(SlidingWindowAttention(2, 5, num_kv_heads=1, **options), tensors, call))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_are_the_same_on_every_run_and_any_number_of_threads(dtype):
    layer = SlidingWindowAttention(4, 16, 300, num_kv_heads=2, keep_first=3, learned_sinks=True, causal=False)
    tensors = [x.requires_grad_() for x in qkv(700, dtype=dtype)]
    output, runs = layer(*tensors), []
    weights = torch.randn_like(output)
    for threads in (1, 2, 2, 5, 5):
        torch.set_num_threads(threads)
        runs.append(torch.autograd.grad(output, [*tensors, layer.sinks], weights, retain_graph=True))
    assert all(torch.equal(first, later) for run in runs for first, later in zip(runs[0], run, strict=True))


@pytest.mark.parametrize("layout", ["head-major", "slice", "every other", "expanded", "negated"])
def test_any_layout_of_the_incoming_gradient(layout):
    case = Case(SlidingWindowAttention(4, 16, 5, num_kv_heads=2), qkv(9), {})
    weights = heads(1, 9, 4, 16, layout=layout)
    if layout == "expanded":
        weights = torch.tensor(2.0).expand_as(weights)
    leaves, weights = case.leaves(), torch._neg_view(weights) if layout == "negated" else weights
    found = torch.autograd.grad(case.run(), leaves, weights)
    for gradient, truth in zip(found, case.true_gradients(weights)[1], strict=True):
        assert_matches(gradient, truth)
