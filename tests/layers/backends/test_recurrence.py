"""These tests compare each backend's convolution and delta rule with a token-by-token loop in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import layers
from layers import backends
from layers.backends.ops import ConvolutionCall, DeltaRuleCall, PlainDeltaRuleCall
from tests.support.kernels import (
    ANY_DTYPE,
    SIZES,
    THREADS,
    assert_both_give,
    instruction_set,  # noqa: F401
    unaligned,
)
from tests.support.oracles import assert_matches, delta_rule, exact

each_instruction_set = pytest.mark.usefixtures("instruction_set")


@each_instruction_set
@settings(max_examples=15)
@given(
    tokens=SIZES, channels=st.sampled_from([1, 9, 700]), taps=st.integers(1, 4), dilation=st.integers(1, 3),
    dtype=ANY_DTYPE, stored=ANY_DTYPE, threads=THREADS,
)  # fmt: skip
def test_convolution(tokens, channels, taps, dilation, dtype, stored, threads):
    torch.set_num_threads(threads)
    x, weight = (
        torch.randn(2, tokens, channels).to(dtype),
        unaligned(torch.randn(channels, 1, taps).to(stored)),
    )
    padded = F.pad(exact(x).mT, ((taps - 1) * dilation, 0))
    truth = F.silu(F.conv1d(padded, exact(weight), dilation=dilation, groups=channels)).mT
    assert_both_give(ConvolutionCall(x, None, None, weight, dilation), truth)


@each_instruction_set
@settings(max_examples=15)
@given(
    tokens=SIZES, key_size=SIZES, value_size=SIZES, group=st.integers(1, 2), dtype=ANY_DTYPE, threads=THREADS,
    fading=st.sampled_from([0.0, 0.1, 200.0]),
)  # fmt: skip
def test_delta_rule(tokens, key_size, value_size, group, dtype, threads, fading):
    torch.set_num_threads(threads)
    heads = 2 * group
    x = torch.randn(2, tokens, 4 * key_size + heads * value_size).to(dtype)
    gates = torch.cat((torch.rand(2, tokens, heads), -fading * torch.rand(2, tokens, heads)), dim=-1)
    query, key, value = x.tensor_split([2 * key_size, 4 * key_size], dim=-1)
    parts = query.unflatten(-1, (2, -1)), key.unflatten(-1, (2, -1)), value.unflatten(-1, (heads, -1))
    truth, _ = delta_rule(*map(exact, (*parts, *gates.chunk(2, dim=-1))), None, key_size**-0.5, True)
    assert_both_give(DeltaRuleCall(x, gates, 2, key_size), truth)


def assert_gradients(call, oracle):
    """Both backends give the oracle's results and gradients, for each floating-point field of `call`."""

    def with_gradients(function, convert):
        fields = [
            convert(x).requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in call
        ]
        results = function(type(call)(*fields))
        results = results if isinstance(results, tuple) else (results,)
        generator = torch.Generator().manual_seed(0)
        given = [torch.randn(x.shape, generator=generator).bfloat16().half().to(x.dtype) / 4 for x in results]
        leaves = [x for x in fields if torch.is_tensor(x) and x.requires_grad]
        return *results, *torch.autograd.grad(results, leaves, given)

    def native(call):
        assert backends.explain(call, "cpu").startswith("uses native")
        return backends.run(call, "cpu")

    truths = with_gradients(oracle, exact)
    for function, convert in ((native, torch.detach), (lambda x: backends.run(x, "reference"), exact)):
        for found, truth in zip(with_gradients(function, convert), truths, strict=True):
            size = truth.abs().max().clamp(min=1).item()  # a gradient is a sum of terms of this size
            assert_matches(found / 2 ** math.ceil(math.log2(size)), truth / 2 ** math.ceil(math.log2(size)))


@each_instruction_set
@settings(max_examples=12)
@given(
    tokens=SIZES, channels=st.sampled_from([1, 9, 700]), taps=st.integers(1, 4), dilation=st.integers(1, 3),
    dtype=ANY_DTYPE, stored=ANY_DTYPE, threads=THREADS, document=st.sampled_from([None, 1, 5]),
)  # fmt: skip
def test_gradients_of_the_convolution(tokens, channels, taps, dilation, dtype, stored, threads, document):
    torch.set_num_threads(threads)
    x, weight = torch.randn(2, tokens, channels).to(dtype), torch.randn(channels, 1, taps).to(stored)
    offsets = document and torch.arange(tokens).expand(2, -1) % document

    def oracle(call):
        parts = (F.pad(x.mT, ((taps - 1) * dilation, 0)) for x in call.input.split(document or tokens, dim=1))
        sums = [
            (x.unfold(2, (taps - 1) * dilation + 1, 1)[..., ::dilation] * call.weight).sum(-1) for x in parts
        ]
        return F.silu(torch.cat(sums, dim=2)).mT

    assert_gradients(ConvolutionCall(x, None, None, weight, dilation, offsets), oracle)


def plain_call(
    tokens, key_size, value_size, group=2, dtype=torch.float32, fading=0.1, resumes=True, unit=True
):
    heads = 2 * group
    query, key = (torch.randn(2, 2, tokens, 2, key_size) / (1 if unit else 2 * key_size**0.5)).to(dtype)
    value, (strength, fraction) = torch.randn(2, tokens, heads, value_size), torch.rand(2, 2, tokens, heads)
    log_decay = (-0.1 * fraction).where(fraction < 0.9, -fading) if fading == math.inf else -fading * fraction
    state = torch.randn(2, heads, value_size, key_size).mT if resumes else None
    return PlainDeltaRuleCall(query, key, value.to(dtype), strength, log_decay, state, 0.3, unit)


@each_instruction_set
@settings(max_examples=12)
@given(
    sizes=st.tuples(SIZES, st.sampled_from([3, 16, 70]), SIZES), group=st.integers(1, 2), dtype=ANY_DTYPE,
    fading=st.sampled_from([0.0, 0.1, 200.0, math.inf]), resumes=st.booleans(), unit=st.booleans(),
    threads=THREADS,
)  # fmt: skip
def test_gradients_of_the_delta_rule(sizes, group, dtype, fading, resumes, unit, threads):
    torch.set_num_threads(threads)
    assert_gradients(plain_call(*sizes, group, dtype, fading, resumes, unit), lambda call: delta_rule(*call))


def test_second_derivatives():
    call, found = plain_call(5, 4, 3), []
    for function in (lambda x: backends.run(x, "cpu"), lambda x: delta_rule(*x)):
        key = call.key.clone().requires_grad_()
        (first,) = torch.autograd.grad(
            function(call._replace(key=key))[0].square().sum(), key, create_graph=True
        )
        found.append(torch.autograd.grad(first.square().sum(), key))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_the_block_trains_natively():
    with backends.explaining() as lines:
        layers.GatedDeltaNet(16, 2)(torch.randn(1, 5, 16))
    assert {"convolution: uses native convolution", "delta rule: uses native delta rule"} <= set(lines)
