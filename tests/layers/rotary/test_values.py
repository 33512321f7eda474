"""Both rotary modules against the closed form, on every backend."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import AscendDeepseekScalingRotaryEmbedding, AscendRotaryEmbedding, TorchairRotaryEmbedding
from layers._support.overlap import overlap, overlaps_itself
from tests.support import oracles
from tests.support.oracles import assert_matches, frequencies, operator_slack, phase_slack

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@pytest.fixture(params=[AscendRotaryEmbedding, TorchairRotaryEmbedding])
def rotary(request, backend):
    return lambda *args, **kwargs: request.param(*args, backend=backend, **kwargs)


def check(module, positions, dtype=torch.float32, **options):
    """Rotates random heads and compares them with the closed form of the default rule."""
    query, key = (torch.randn(*positions.shape, n, module.head_size).to(dtype) for n in (4, 2))
    spectrum = frequencies(module.rotary_dim, module.base)
    for x, result in zip((query, key), module(positions, query, key, **options), strict=True):
        assert result.dtype == dtype
        expected = oracles.rotate(x, positions, spectrum, neox=module.is_neox_style)
        assert_matches(result, expected, slack=phase_slack(x, positions) + operator_slack(module.backend, x))


@settings(max_examples=40)
@given(data=st.data())
def test_any_shape_layout_and_option(rotary, backend, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    size, dtype, neox, inplace = (
        draw(2, 6, 17, 64, 80, 128),
        draw(*DTYPES),
        draw(True, False),
        draw(False, True),
    )
    rotary_dim = draw(size // 2 * 2, max(2, size // 4 * 2))
    tokens, heads, key_heads = draw((1,), (5,), (2, 3), (3, 1)), draw(1, 3, 6), draw(1, 3)
    positions = torch.randint(
        0, 40, draw(tokens, (1,) * (len(tokens) - 1) + tokens[-1:]), dtype=draw(torch.int64, torch.int32)
    )
    offsets = draw(None, torch.randint(0, 9, tokens[-1:]))
    fused = torch.randn(*tokens, (heads + 2 * key_heads) * size * 2).to(dtype)
    view = draw(fused[..., ::2], fused.chunk(2, dim=-1)[0])
    query, key, value = view.split([heads * size, key_heads * size, key_heads * size], dim=-1)
    if draw(True, False):
        query, key = query.unflatten(-1, (-1, size)), key.unflatten(-1, (-1, size))
    operands = [query, key][: draw(2, 1)]
    before, value_before = [x.clone() for x in operands], value.clone()

    override = draw(None, neox)
    module = rotary(size, rotary_dim, 16, 500.0, neox if override is None else not neox, dtype)
    results = module(
        positions, query, operands[1] if len(operands) == 2 else None, offsets, override, inplace=inplace
    )

    assert (results[1] is None) == (len(operands) == 1)
    where = positions if offsets is None else positions + offsets
    for x, original, result in zip(operands, before, results, strict=False):
        expected = oracles.rotate(
            original.reshape(*tokens, -1, size), where, frequencies(rotary_dim, 500.0), neox=neox
        )
        assert result.dtype == dtype
        assert_matches(
            result,
            expected.view(x.shape),
            slack=phase_slack(original, where) + operator_slack(backend, original),
        )
        assert torch.equal(x, result if inplace else original)
    assert torch.equal(value, value_before)


def test_pair_layouts(rotary):
    x, c, s = torch.tensor([[1.0, 0, 0, 0]]), math.cos(1), math.sin(1)
    assert_matches(rotary(4, is_neox_style=False)(torch.tensor([1]), x)[0], torch.tensor([[c, s, 0, 0]]))
    assert_matches(rotary(4)(torch.tensor([1]), x)[0], torch.tensor([[c, 0, s, 0]]))


def test_partial_rotation_leaves_the_tail(rotary):
    module, x = rotary(128, 96), torch.randn(9, 2, 128)
    check(module, torch.arange(9))
    assert torch.equal(module(torch.arange(9), x, x)[0][..., 96:], x[..., 96:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_positions_past_the_table(rotary, dtype):
    module = rotary(64, max_position_embeddings=16, dtype=dtype)
    for positions in (torch.arange(40), torch.tensor([1000]), torch.tensor([3, 90_000])):
        check(module, positions, dtype)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_keeps_neighbouring_positions_apart(rotary, backend, device, autocast):
    positions, query = torch.tensor([256, 257, 100_000]), torch.randn(1, 2, 64).bfloat16().repeat(3, 1, 1)
    wide = rotary(64)(positions, query.float(), query.float())[0]
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        result = rotary(64, dtype=torch.bfloat16)(positions, query, query)[0]
    assert not torch.equal(result[0], result[1])
    assert_matches(result, wide, slack=operator_slack(backend, query))


def test_far_positions_keep_their_phase(rotary, device):
    if device == "npu":
        pytest.skip("no float64 for positions that are on the device")
    module, x = rotary(64), torch.randn(3, 2, 64)
    positions = torch.tensor([2**20, 9_999_999, 2**31 + 5])
    assert_matches(module(positions, x, x)[0], oracles.rotate(x, positions, module.inv_freq))


def test_casts_change_nothing(rotary):
    positions, x = torch.tensor([7, 30_000]), torch.randn(2, 2, 64)
    cast = rotary(64).to(torch.bfloat16).float().half()
    assert cast.cos.dtype == cast.sin.dtype == torch.float32
    assert torch.equal(cast(positions, x)[0], rotary(64)(positions, x)[0])
    for buffer in cast.buffers():  # as mixed-precision wrappers do
        buffer.data = buffer.data.bfloat16()
    assert torch.equal(cast(positions[:1], x[:1])[0], rotary(64)(positions[:1], x[:1])[0])


@pytest.mark.parametrize("moved", [True, False])
def test_built_on_meta(rotary, device, moved):
    with torch.device("meta"):
        module = rotary(64)
    normal, x = rotary(64), torch.randn(5, 2, 64)
    assert module.cos.is_meta
    assert normal.state_dict() == {}
    (module.to_empty(device=device) if moved else module).load_state_dict({}, assign=not moved)
    assert torch.equal(module(torch.arange(5), x, x)[0], normal(torch.arange(5), x, x)[0])
    assert torch.equal(module.cos, normal.cos)


def test_two_bases_in_one_process(rotary):
    modules = [rotary(96, base=base, dtype=torch.float16) for base in (100.0, 1e6)]
    for module in modules * 2:
        check(module, torch.arange(20), torch.float16)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)])
def test_zero_tokens(rotary, shape):
    query, key = rotary(64)(
        torch.zeros(shape, dtype=torch.long), torch.zeros(*shape, 128), torch.zeros(*shape, 1, 64)
    )
    assert (query.shape, key.shape) == ((*shape, 128), (*shape, 1, 64))


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("inplace", [False, True])
def test_gradients(rotary, neox, inplace):
    positions, leaves = (
        torch.randint(0, 30, (2, 3)),
        [torch.randn(2, 3, n, 24, requires_grad=True) for n in (4, 1)],
    )
    results = rotary(24, 16, is_neox_style=neox)(positions, leaves[0] * 1, leaves[1] * 1, inplace=inplace)
    weights = [torch.randn_like(x) for x in leaves]
    expected = [oracles.rotate(x, positions, frequencies(16), neox=neox) for x in leaves]
    wanted = torch.autograd.grad(expected, leaves, [oracles.exact(w) for w in weights])
    for gradient, truth in zip(torch.autograd.grad(results, leaves, weights), wanted, strict=True):
        assert_matches(gradient, truth)


def test_in_place_with_one_tensor_as_query_and_key(rotary):
    x = torch.randn(4, 2, 64)
    expected = oracles.rotate(x, torch.arange(4), frequencies(64))
    rotary(64)(torch.arange(4), x, x, inplace=True)
    assert_matches(x, expected)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("rotary_dim", [32, 64])
def test_overlapping_views(rotary, neox, rotary_dim):
    module, positions = rotary(64, rotary_dim, is_neox_style=neox), torch.arange(4)
    for x in (torch.randn(4, 96).unfold(1, 64, 16), torch.randn(1, 3, 64).expand(4, 3, 64)):
        expected = oracles.rotate(x, positions, frequencies(rotary_dim), neox=neox)
        assert_matches(module(positions, x, x)[1], expected)
        with pytest.raises(ValueError, match="do not share memory"):
            module(positions, x, inplace=True)


@pytest.mark.parametrize("tokens", [1, 4])
def test_in_place_with_heads_that_query_and_key_share(rotary, tokens):
    x, positions = torch.randn(tokens, 4, 64), torch.arange(tokens) + 1
    expected = oracles.rotate(x, positions, frequencies(64))
    rotary(64)(positions, x[:, :3], x[:, 2:], inplace=True)
    assert_matches(x, expected)


@given(data=st.data())
def test_no_shared_memory_goes_unseen(data):
    cells, axis = torch.arange(200), st.tuples(st.integers(1, 3), st.sampled_from([0, 1, 2, 4, 8, 16, 24]))
    a, b = (
        cells.as_strided(
            *zip(*data.draw(st.lists(axis, min_size=1, max_size=3)), strict=True),
            data.draw(st.integers(0, 20)),
        )
        for _ in range(2)
    )
    assert overlaps_itself(a) or len(a.unique()) == a.numel()
    assert overlap(a, b) or not set(a.flatten().tolist()) & set(b.flatten().tolist())


@pytest.mark.parametrize("dim", [1, 2])
def test_the_parts_of_a_fused_projection_share_no_memory(dim):
    query, key, _ = torch.empty(5, 6, 24).chunk(3, dim)
    assert not (overlap(query, key) or overlap(key, query) or overlaps_itself(key))


def test_autograd_notices_an_overwritten_input(rotary):
    weight, x = torch.ones(1, requires_grad=True), torch.randn(4, 2, 64)
    product = weight * x
    rotary(64)(torch.arange(4), x, x.clone(), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_mixed_and_wide_dtypes(rotary):
    positions, query, key = torch.arange(3), torch.randn(3, 1, 64).double(), torch.randn(3, 1, 64).half()
    for x, result in zip((query, key), rotary(64)(positions, query, key), strict=True):
        assert result.dtype == x.dtype
        assert_matches(result, oracles.rotate(x, positions, frequencies(64)))


def test_gather_once_and_rotate(rotary):
    module, positions, x = rotary(64, 32), torch.tensor([[5, 0, 9]]), torch.randn(2, 3, 128)
    cos, sin = module.cos_sin(positions)
    angles = oracles.exact(positions)[..., None] * frequencies(32).repeat(2)
    assert_matches(cos, angles.cos())
    assert_matches(sin, angles.sin())
    assert_matches(module.rotate(x, x, cos, sin)[1], module.forward_oot(positions, x, x)[1])


def test_copies_and_inference_mode(rotary):
    module = rotary(64, max_position_embeddings=8, init_cache=False)
    assert len(module.cos) == 0
    with torch.inference_mode():
        check(module, torch.arange(30))
    for other in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        check(other, torch.arange(30))
        x = torch.randn(3, 64, requires_grad=True)
        other(torch.arange(3), x)[0].square().sum().backward()
        assert_matches(x.grad, 2 * x)  # a rotation keeps lengths


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
def test_two_threads(kind):
    module = kind(64, max_position_embeddings=4)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda start: check(module, torch.arange(start, start + 40)), range(0, 9000, 70)))


@pytest.mark.parametrize("neox", [True, False])
def test_deepseek_module(backend, neox):
    module = AscendDeepseekScalingRotaryEmbedding(
        64,
        64,
        32,
        10_000,
        neox,
        4,
        torch.float32,
        attn_factor=0.9,
        mscale=1.0,
        mscale_all_dim=0.5,
        backend=backend,
    )
    spectrum = AscendRotaryEmbedding(64, None, 32, scaling={"rope_type": "yarn", "factor": 4}).inv_freq
    amplitude = 0.9 * (1 + 0.1 * math.log(4)) / (1 + 0.05 * math.log(4))
    positions, query, key = torch.tensor([0, 5, 127]), torch.randn(3, 4, 64), torch.randn(3, 64)
    for x, result in zip((query, key[:, None]), module(positions, query, key), strict=True):
        y = oracles.rotate(x, positions, spectrum, neox=neox, amplitude=amplitude)
        assert_matches(
            result,
            y if neox else torch.cat((y[..., 0::2], y[..., 1::2]), dim=-1),
            slack=phase_slack(x, positions),
        )
    assert_matches(
        module.rotate(query, None, *module.cos_sin(positions))[0], module(positions, query, key)[0]
    )
    assert module.cos_sin_cache.shape == (128, 64)
    assert_matches(
        torch.stack((module.cos_cached, module.sin_cached)), torch.stack(module.cos_sin(torch.arange(128)))
    )


@pytest.mark.parametrize("negated", [0, 1])
def test_lazily_negated_positions_and_operands(rotary, negated):
    module, tensors = rotary(16), [torch.tensor([5, 900, 7]), torch.randn(3, 2, 16)]
    truth = module(*tensors)[0]
    tensors[negated] = torch._neg_view(-tensors[negated])
    torch.testing.assert_close(module(*tensors)[0], truth)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_head_size_that_is_assigned_later_must_hold_the_angles(rotary, tokens):
    module, positions, x = rotary(64), torch.arange(tokens), torch.ones(tokens, 64)
    module(positions, x, x)
    module.head_size = 16
    with pytest.raises(ValueError, match="at least the 64 rotary channels, got 16"):
        module(positions, x, x)
