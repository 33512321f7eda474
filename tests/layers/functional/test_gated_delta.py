"""These tests compare `chunk_gated_delta_rule` with a token-by-token loop in float64."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import backends
from layers.functional import chunk_gated_delta_rule
from tests.support.oracles import delta_rule, exact


def operands(batch, tokens, sequences, heads=4):
    q, k = torch.randn(2, batch, tokens, 2, 6) / 3
    g, beta = torch.rand(2, batch, tokens, heads)
    v, state = torch.randn(batch, tokens, heads, 5), torch.randn(sequences, heads, 6, 5)
    return {"q": q, "k": k, "v": v, "g": -g / 4, "beta": beta, "initial_state": state}


def oracle(lengths, scale, unit, q, k, v, g, beta, initial_state=None):
    if lengths is None:
        return delta_rule(q, k, v, beta, g, initial_state, scale, unit)
    states = [None] * len(lengths) if initial_state is None else initial_state.split(1)
    parts = zip(*(x.split(lengths, dim=1) for x in (q, k, v, beta, g)), states, strict=True)
    outputs, states = zip(*(delta_rule(*part, scale, unit) for part in parts), strict=True)
    return torch.cat(outputs, dim=1), torch.cat(states)


def with_gradients(function, tensors, **options):
    leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    results = function(**leaves, **options)
    found = torch.autograd.grad(sum(x.sin().sum() for x in results), list(leaves.values()))
    return [exact(x) for x in (*results, *found)]


def assert_like_the_oracle(function, tensors, lengths, scale=None, unit=True):
    expected = with_gradients(
        lambda **x: oracle(lengths, scale or 6**-0.5, unit, **x),
        {name: exact(x) for name, x in tensors.items()},
    )
    found = with_gradients(
        function, tensors, scale=scale, output_final_state=True, use_qk_l2norm_in_kernel=unit,
        cu_seqlens=lengths and torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
    )  # fmt: skip
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@settings(max_examples=20)
@given(
    lengths=st.none() | st.lists(st.sampled_from([0, 1, 5, 35]), min_size=1, max_size=5).filter(any),
    heads=st.sampled_from([2, 4]), resumes=st.booleans(), unit=st.booleans(),
    scale=st.sampled_from([None, 0.7]), dtype=st.sampled_from([torch.float32, torch.float64]),
)  # fmt: skip
def test_results_and_gradients(lengths, heads, resumes, unit, scale, dtype):
    sizes = (2, 37, 2) if lengths is None else (1, sum(lengths), len(lengths))
    tensors = {
        name: x.to(dtype) for name, x in operands(*sizes, heads).items() if resumes or "state" not in name
    }
    with backends.explaining() as lines:
        assert_like_the_oracle(chunk_gated_delta_rule, tensors, lengths, scale, unit)
    assert lines and all(("uses native" in line) == (dtype is torch.float32) for line in lines)


@pytest.mark.parametrize("layouts", [[None], [[3, 0, 6], [1, 7, 1]]], ids=["rows", "packed"])
def test_one_graph_serves_every_layout(layouts, graphs):
    compiled = torch.compile(chunk_gated_delta_rule, backend=graphs, fullgraph=True)
    for lengths in layouts:
        assert_like_the_oracle(compiled, operands(1, 9, len(lengths or [9])), lengths)
    assert len(graphs.seen) == 1 and "recur_plain_cpu" in graphs.seen[0].code


def test_dtypes_and_no_tokens():
    for tokens in (3, 0):
        tensors = {name: x.bfloat16() for name, x in operands(2, tokens, 2).items()}
        assert chunk_gated_delta_rule(**tensors)[1] is None
        output, state = chunk_gated_delta_rule(**tensors, output_final_state=True)
        assert (output.dtype, output.shape, state.dtype) == (
            torch.bfloat16,
            tensors["v"].shape,
            torch.float32,
        )
    assert torch.equal(state, tensors["initial_state"].float())


def test_a_nan_stays_in_its_sequence():
    tensors = operands(1, 9, 2)
    tensors["v"][0, 1] = torch.nan
    assert chunk_gated_delta_rule(**tensors, cu_seqlens=torch.tensor([0, 4, 9]))[0][:, 4:].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(3, 2, 6)}, r"q must be \[B, T, heads, channels\]"),
        ({"k": torch.ones(1, 3, 2, 7)}, r"k must have shape \[1, 3, 2, 6\]"),
        ({"v": torch.ones(1, 3, 3, 5)}, "multiple of the 2 heads of q, got 3"),
        ({"v": torch.ones(1, 3, 4, 5).half()}, "one dtype"),
        ({"g": None}, "g must be a floating-point tensor"),
        ({"beta": torch.ones(1, 3, 4, device="meta")}, "beta must have shape .* on cpu"),
        ({"scale": torch.nan}, "scale must be a finite number"),
        ({"cu_seqlens": torch.tensor([0, 1, 3])}, r"initial_state must have shape \[2, 4, 6, 5\]"),
        ({"cu_seqlens": torch.tensor([0, 4])}, "cu_seqlens must rise from 0 to the 3"),
        (operands(2, 3, 2) | {"cu_seqlens": torch.tensor([0, 3])}, "a batch of one row"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        chunk_gated_delta_rule(**operands(1, 3, 1) | change)
