"""These tests compare each backend's convolution and delta rule with a token-by-token loop in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from layers.backends.ops import ConvolutionCall, DeltaRuleCall
from tests.support.kernels import (
    ANY_DTYPE,
    SIZES,
    THREADS,
    assert_both_give,
    instruction_set,  # noqa: F401
    unaligned,
)
from tests.support.oracles import exact

pytestmark = pytest.mark.usefixtures("instruction_set")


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
    query, key, value = exact(x).tensor_split([2 * key_size, 4 * key_size], dim=-1)
    query, key = (y.unflatten(-1, (2, -1)).repeat_interleave(group, dim=2) for y in (query, key))
    query, key = (y / (y.square().sum(dim=-1, keepdim=True) + 1e-6).sqrt() for y in (query, key))
    strength, decay = exact(gates)[..., :heads, None, None], exact(gates)[..., heads:, None, None].exp()
    memory, truth = torch.zeros(2, heads, key_size, value_size, dtype=torch.float64), []
    for t in range(tokens):
        memory, k = memory * decay[:, t], key[:, t, :, None]
        memory = memory + k.mT * strength[:, t] * (value[:, t].view(2, heads, 1, -1) - k @ memory)
        truth.append((query[:, t, :, None] @ memory)[:, :, 0] / key_size**0.5)
    assert_both_give(DeltaRuleCall(x, gates, 2, key_size), torch.stack(truth, dim=1))
