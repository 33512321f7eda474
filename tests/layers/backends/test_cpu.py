"""The native kernels are tested over odd sizes, strides and thread counts, in every instruction set."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import AscendRotaryEmbedding, SlidingWindowAttention, backends
from layers.attention.sliding_window import attend_with_sinks
from layers.backends.cpu import linear as cpu_linear
from layers.backends.cpu import native
from layers.backends.ops import HeadMatrices, HeadProductCall, MoECall, RoutingCall
from layers.blocks.norm import RMSNorm
from layers.linear import Linear, checked_projection, project
from tests.support import oracles
from tests.support.attention import DTYPES, cases, expected, feed, qkv
from tests.support.kernels import (
    THREADS,
    instruction_set,  # noqa: F401
    unaligned,
)
from tests.support.oracles import assert_matches, exact


def test_the_kernels_are_built():
    assert native.LOAD_ERROR is None
    x = torch.ones(1, 1, 1, 8)
    assert SlidingWindowAttention(1, 8).explain(x, x, x) == "uses native attention"
    assert AscendRotaryEmbedding(8).explain(torch.tensor([[0]]), x, x) == "uses native rotary"


@settings(max_examples=60)
@given(case=cases("cpu"), threads=THREADS)
def test_attention(instruction_set, case, threads):
    torch.set_num_threads(threads)
    tensors, options = case.arguments()
    with torch.no_grad():
        assert case.layer.explain(*tensors, **options) == "uses native attention"
    case.check()


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("heads", [3, 40])
def test_decode_split_over_threads(instruction_set, threads, heads):
    torch.set_num_threads(threads)
    layer = SlidingWindowAttention(heads, 72, 600, num_kv_heads=1, keep_first=2, learned_sinks=True)
    tensors, mask = [torch.randn(1, 703, n, 72) for n in (heads, 1, 1)], torch.arange(703)[None] % 500 < 250
    output = feed(layer, layer.new_cache(), tensors, [700, 1, 1, 1], mask)[:, -3:]
    assert_matches(output, expected(layer, tensors[0][:, -3:], *tensors[1:], key_mask=mask))


@settings(max_examples=12)
@given(
    heads=st.sampled_from([(4, 1), (9, 3), (40, 1), (4, 4)]), window=st.sampled_from([30, 270, 290, 1000]),
    held=st.sampled_from([20, 250, 280, 380]), threads=THREADS,
)  # fmt: skip
def test_a_token_of_a_step_has_the_bits_that_it_has_alone(instruction_set, heads, window, held, threads):
    torch.set_num_threads(threads)
    layer = SlidingWindowAttention(heads[0], 24, window, num_kv_heads=heads[1], keep_first=2)
    tensors = [torch.randn(2, held + 16, n, 24) for n in (*heads, heads[1])]
    together = feed(layer, layer.new_cache(), tensors, [held, 13, 3])[:1, held:]
    alone = feed(layer, layer.new_cache(), [x[:1] for x in tensors], [held] + [1] * 16)[:, held:]
    assert torch.equal(together, alone)


@settings(max_examples=60)
@given(
    pairs=st.integers(1, 70), tail=st.sampled_from([0, 1, 9]), tokens=st.sampled_from([1, 3, 301]),
    dtype=st.sampled_from(DTYPES), neox=st.booleans(), inplace=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_rotary(instruction_set, pairs, tail, tokens, dtype, neox, inplace, threads):
    torch.set_num_threads(threads)
    positions, x = (
        torch.randint(0, 9, (2, tokens)),
        torch.randn(2, 5, tokens, 2 * pairs + tail).to(dtype).transpose(1, 2),
    )
    truth = oracles.rotate(x, positions, oracles.frequencies(2 * pairs), neox=neox)
    module = AscendRotaryEmbedding(x.shape[-1], 2 * pairs, is_neox_style=neox)
    assert_matches(torch.cat(module(positions, x[:, :, :3], x[:, :, 3:], inplace=inplace), dim=2), truth)


@pytest.mark.parametrize("neox", [True, False])
def test_bfloat16_rotation_rounds_every_value_as_torch_does(instruction_set, neox):
    """One channel of each pair is zero, so a result is a single product, whatever the order of the sums."""
    x = torch.zeros(2, 2048, 32, 2, dtype=torch.bfloat16)
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(x.dtype).view(2048, 32)
    x[0, ..., 0], x[1, ..., 1] = every_value, every_value
    # Factors with few bits give ties, and the last is a NaN whose low bits would carry into its sign.
    cos, sin = torch.randint(-40, 40, (2, 2048, 32)) / 16
    cos[1030, 7] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    first, second = x.float().unbind(-1)
    truth = torch.stack((first * cos - second * sin, second * cos + first * sin), dim=-1).to(x.dtype)
    x, truth = ((y.mT if neox else y).flatten(-2) for y in (x, truth))
    cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
    native.run(native.kernels.rotate(
        token_axes=2, head_size=64, query=x, query_output=None, key=None, first_row=0,
        cos=cos, sin=sin, interleaved=not neox, threads=1,
    ))  # fmt: skip
    torch.testing.assert_close(x, truth, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=80)
@given(
    rows=st.sampled_from([1, 2, 3, 5, 8, 16, 17, 23, 530]), depth=st.sampled_from([1, 7, 16, 50, 129, 1043]),
    widths=st.lists(st.sampled_from([1, 3, 16, 67, 130]), min_size=1, max_size=3),
    stored=st.sampled_from(DTYPES), dtype=st.sampled_from(DTYPES), bias=st.booleans(),
    gated=st.booleans(), threads=THREADS,
)  # fmt: skip
def test_linear(instruction_set, rows, depth, widths, stored, dtype, bias, gated, threads):
    torch.set_num_threads(threads)
    widths = widths[:1] * 2 if gated else widths
    linears = [Linear(depth, width, bias).to(stored).requires_grad_(False) for width in widths]
    linears[0].weight.data = unaligned(linears[0].weight)
    norm = RMSNorm(depth, 1e-3).to(stored).requires_grad_(False)
    norm.weight.uniform_(0.5, 1.5)
    x = torch.randn(depth, rows).to(dtype).T

    normalized = exact(x) / (exact(x).square().mean(dim=-1, keepdim=True) + 1e-3).sqrt() * exact(norm.weight)
    assert_matches(norm(x), normalized)
    truths = [exact(x) @ exact(linear.weight).T + (exact(linear.bias) if bias else 0) for linear in linears]
    if gated:
        truths = [F.silu(truths[0]) * truths[1]]
    results = project(x, *linears, gated=gated)
    for result, truth in zip(results, truths, strict=True):
        assert result.dtype == dtype
        assert_matches(result, truth)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_round_as_torch_does(instruction_set, dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    for factor in (1.0, 1.001, 0.37, 1e-3):
        linear = Linear(1, 1).requires_grad_(False)
        linear.weight.fill_(factor)
        truth = (every_value.float() * linear.weight).to(dtype)
        torch.testing.assert_close(linear(every_value), truth, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "dtype", "operator"),
    [
        (16, torch.bfloat16, "native linear"),
        (17, torch.bfloat16, "reference"),
        (17, torch.float32, "native linear"),
    ],
)
def test_pytorch_is_preferred_on_bfloat16_units(monkeypatch, rows, dtype, operator):
    monkeypatch.setattr(cpu_linear, "HAS_BFLOAT16_UNITS", True)
    linear, x = Linear(40, 24).bfloat16().requires_grad_(False), torch.randn(rows, 40).to(dtype)
    assert backends.explain(checked_projection(x, [linear]), None).startswith(f"uses {operator}")
    assert_matches(linear(x), exact(x) @ exact(linear.weight).T)


def test_swapped_weights_are_checked_before_the_kernel_reads_them():
    linear = Linear(8, 4, bias=True).requires_grad_(False)
    linear.bias.data = torch.ones(2)
    with pytest.raises(ValueError, match=r"bias of \[2\]"):
        linear(torch.ones(1, 8))
    linear.bias, linear.weight.data = None, torch.randn(8, 4).T
    assert_matches(linear(torch.eye(8)), linear.weight.T)
    with pytest.raises(ValueError, match=r"input of shape \[1, 9\]"):
        linear(torch.ones(1, 9))


def test_wrappers_and_transforms_go_to_the_reference():
    from torch.testing._internal.two_tensor import TwoTensor

    module, positions, x = AscendRotaryEmbedding(8), torch.arange(3), torch.randn(2, 3, 1, 8)
    truth = oracles.rotate(x, positions, oracles.frequencies(8))
    assert "not a TwoTensor" in module.explain(positions, TwoTensor(x[0], x[1].clone()))
    assert_matches(module(positions, TwoTensor(x[0], x[1].clone()))[0].b, truth[1])
    assert_matches(torch.vmap(lambda x: module(positions, x)[0])(x), truth)
    with torch.autograd.forward_ad.dual_level():
        dual = module(positions, torch.autograd.forward_ad.make_dual(x[0], x[1]))[0]
        assert_matches(torch.autograd.forward_ad.unpack_dual(dual).tangent, truth[1])


def run_attention(tensors):
    return SlidingWindowAttention(4, 16, 64, num_kv_heads=2)(*tensors[0])


def test_in_a_forked_worker_after_the_parent_used_threads():
    tensors = qkv(300)
    ours = run_attention([tensors])
    loader = torch.utils.data.DataLoader(
        [tensors], collate_fn=run_attention, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert_matches(next(iter(loader)), ours)


def test_without_the_extension_the_reference_runs_and_says_so_once():
    script = """
import sys, warnings
sys.modules["layers.backends.cpu._kernels"] = None
import torch, layers
warnings.simplefilter("always")
x = torch.ones(1, 2, 1, 8)
for _ in range(2):
    assert torch.equal(layers.SlidingWindowAttention(1, 8)(x, x, x), x)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr.count("the slower PyTorch reference is running") == 1


def negated(tensor):
    """Return the same values, over memory that holds their opposites, as in the `imag` of a conjugate."""
    return torch._neg_view(-tensor)


def assert_same_when_negated(function, *tensors):
    truth = function(*tensors)
    for i, tensor in enumerate(tensors):
        torch.testing.assert_close(function(*tensors[:i], negated(tensor), *tensors[i + 1 :]), truth)


@torch.no_grad()
def test_the_negative_bit_in_attention(graphs):
    layer = SlidingWindowAttention(4, 16, 3, num_kv_heads=2, keep_first=1)

    def attend(query, key, value, sinks):
        return attend_with_sinks(layer, query, key, value, sinks)

    assert_same_when_negated(attend, *qkv(6), torch.randn(4))
    assert_same_when_negated(lambda *x: layer(*x[:3], kept_query=x[3]), *qkv(6), qkv(6)[0])
    assert_same_when_negated(lambda *x: feed(layer, layer.new_cache(), x, [4, 1, 1]), *qkv(6))
    assert_same_when_negated(torch.compile(layer, backend=graphs, fullgraph=True), *qkv(6))
    value = torch.randn(1, 6, 2, 1, dtype=torch.complex64).conj().imag
    assert "lazily negated" in layer.explain(*qkv(6)[:2], value)


@torch.no_grad()
@pytest.mark.parametrize("tokens", [1, 5])
def test_the_negative_bit_in_the_other_kernels(tokens):
    rotary, positions = AscendRotaryEmbedding(16), torch.arange(tokens)[None] + 3
    query, key, _ = qkv(tokens)
    assert_same_when_negated(lambda *x: rotary(positions, *x), query, key)
    assert_same_when_negated(rotary.rotate, query, key, *rotary.cos_sin(positions))

    def with_weights(module):
        names = [name for name, _ in module.named_parameters()]

        def run(x, *weights):
            return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x)

        return run, query, *map(torch.randn_like, module.parameters())

    assert_same_when_negated(*with_weights(Linear(16, 8, bias=True)))
    assert_same_when_negated(*with_weights(RMSNorm(16, 1e-3)))

    def multiply_heads(x, weight):
        return backends.run(HeadProductCall(x, HeadMatrices(weight, 0, 16, False)), None)

    assert_same_when_negated(multiply_heads, query, torch.randn(64, 8))

    def route(logits, bias):
        return backends.run(RoutingCall(logits, bias, 2, 1, 1, True, 1.0), None)

    def mix(x, weights, *matrices):
        return backends.run(MoECall(x, weights, torch.zeros(tokens, 1).long(), [0], list(matrices)), None)

    assert_same_when_negated(route, torch.randn(tokens, 6), torch.randn(6))
    assert_same_when_negated(mix, torch.randn(tokens, 4), torch.rand(tokens, 1), *torch.randn(3, 4, 4))
