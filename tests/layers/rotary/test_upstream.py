"""What code written for vLLM's and the Ascend plugin's classes calls."""

import copy
import math

import pytest
import torch

from layers import AscendDeepseekScalingRotaryEmbedding, AscendRotaryEmbedding, TorchairRotaryEmbedding
from tests.support import oracles
from tests.support.oracles import assert_matches, frequencies

each_kind = pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])


def cache_of(base, rows=40):
    angles = torch.arange(rows, device="cpu")[:, None] * frequencies(64, base)
    return torch.cat((angles.cos(), angles.sin()), dim=1).float().to(torch.get_default_device())


def deepseek(neox=False, **options):
    return AscendDeepseekScalingRotaryEmbedding(64, 64, 10, 10_000, neox, 2.55, torch.float32, **options)


@each_kind
def test_forward_native_runs_no_device_operator(kind, install_npu):
    npu, positions, x = install_npu("A2"), torch.arange(5), torch.randn(5, 2, 64).half()
    npu.last_call = None
    query, key = kind(64, backend="npu").forward_native(positions, x, offsets=positions)
    assert_matches(query, oracles.rotate(x, 2 * positions, frequencies(64)))
    assert key is None
    assert npu.last_call is None


@each_kind
@pytest.mark.parametrize("seqlen", [0, 7, 40])
def test_get_cos_sin(kind, seqlen):
    cos, sin = kind(64, None, 16, dtype=torch.float16).get_cos_sin(seqlen)
    assert (cos.shape, cos.dtype) == ((seqlen, 32), torch.float16)
    assert_matches(torch.cat((cos, sin), dim=1), cache_of(10_000.0, seqlen))


@each_kind
def test_an_assigned_cache_decides_every_call(kind, backend):
    module = kind(64, None, 16, backend=backend)
    module.cos_sin_cache = cache = cache_of(50.0)
    assert module.cos_sin_cache is cache
    for positions in (torch.tensor([9]), torch.tensor([0, 39, 5])):
        x = torch.randn(len(positions), 2, 64)
        expected = oracles.rotate(x, positions, frequencies(64, 50.0))
        for run in (module, module.forward_native, copy.deepcopy(module).half()):
            assert_matches(run(positions, x, x)[1], expected)
        assert_matches(module.rotate(x, None, *module.cos_sin(positions))[0], expected)
    cache *= 2
    assert_matches(module(positions, x, x)[0], 2 * expected)


def test_an_assigned_cache_has_an_end(graphs):
    module, positions, x = (
        TorchairRotaryEmbedding(64, None, 16),
        torch.tensor([39, 40]),
        torch.randn(2, 1, 64),
    )
    module.cos_sin_cache = cache_of(50.0)
    with pytest.raises(ValueError, match=r"below the 40 rows.* got 40"):
        module(positions, x)
    result = torch.compile(module, backend=graphs, fullgraph=True)(positions, x)[0]
    assert_matches(result[:1], oracles.rotate(x, positions, frequencies(64, 50.0))[:1])
    assert result[1].isnan().all()


@each_kind
def test_a_cast_cache_costs_neither_precision_nor_reach(kind):
    module, positions, x = kind(64, None, 16), torch.tensor([3, 500]), torch.randn(2, 64)
    for dtype in (torch.bfloat16, torch.float32):
        module.cos_sin_cache = module.cos_sin_cache.to(dtype)
        assert module.cos_sin_cache.dtype == dtype
        assert torch.equal(module(positions, x)[0], kind(64)(positions, x)[0])
    module.cos_sin_cache = module.cos_sin_cache.to("meta")
    assert module.cos.is_meta


@pytest.mark.parametrize("cache", [None, torch.ones(4, 32), torch.ones(0, 64), torch.ones(4, 64).long()])
def test_a_wrong_cache_is_refused(cache):
    module = AscendRotaryEmbedding(64, None, 40)
    with pytest.raises(ValueError, match="cos_sin_cache must"):
        module.cos_sin_cache = cache
    assert_matches(module.cos_sin_cache, cache_of(10_000.0))


def test_deepseek_attributes():
    module = deepseek(attn_factor=0.9, mscale=0.7)
    assert module.mscale == pytest.approx(0.9 * (1 + 0.07 * math.log(2.55)))
    assert module.max_seq_len == len(module.cos_cached) == 26
    assert module.cos_cached is module.cos_cached
    assert module.sin_cached is module.sin_cached

    x = torch.ones(1, 1, 64)
    for length in (torch.tensor(50), 30):
        module(torch.tensor([0]), x, x, max_seq_len=length)
    assert module.max_seq_len == len(module.cos_sin_cache) == 50
    assert_matches(module.sin_cached, module.cos_sin(torch.arange(50))[1])
    module.cos_sin_cache = cache_of(50.0)
    assert torch.equal(module.sin_cached, cache_of(50.0)[:, 32:].repeat(1, 2))


@pytest.mark.parametrize("neox", [True, False])
def test_deepseek_in_place(backend, neox):
    module, positions, fused = (
        deepseek(neox, backend=backend),
        torch.tensor([0, 5, 20]),
        torch.randn(3, 5, 64),
    )
    kept_order = oracles.rotate(fused, positions, module.inv_freq, neox=neox, amplitude=module.mscale)
    assert_matches(module.forward_native(positions, fused)[0], kept_order)
    query, key = module(positions, fused[:, :4], fused[:, 4], inplace=True)
    expected = kept_order if neox else torch.cat((kept_order[..., 0::2], kept_order[..., 1::2]), dim=-1)
    assert_matches(fused, expected)
    assert torch.equal(torch.cat((query, key), dim=1), fused)


def test_deepseek_explains_a_call_with_the_arguments_of_its_forward():
    module = AscendDeepseekScalingRotaryEmbedding(16, 16, 64, 10_000, False, 2.0, None, backend="reference")
    call = torch.arange(3), torch.ones(3, 2, 16), torch.ones(3, 16)
    assert module.explain(*call, None, True) == module.explain(*call, max_seq_len=500) == "uses reference"
    assert module.max_seq_len == 128
