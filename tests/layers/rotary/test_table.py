"""How the table grows, and what the modules refuse."""

import pytest
import torch

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding
from tests.support.oracles import assert_matches, frequencies


def rotate(module, positions, **options):
    return module(torch.as_tensor(positions), torch.ones(len(positions), module.head_size), **options)[0]


def test_eager_table_grows_once_to_the_rows_asked_for():
    module = AscendRotaryEmbedding(8, max_position_embeddings=16)
    assert module.cos.shape == module.sin.shape == (16, 8)
    for positions in (range(40), [1000]):
        rotate(module, positions)
        table = module.cos
        assert len(table) > max(positions)
        rotate(module, positions)
        assert module.cos is table


@pytest.mark.parametrize("length", [40, torch.tensor(40)])
def test_max_seq_len_grows_the_graph_table(length):
    module = TorchairRotaryEmbedding(8, max_position_embeddings=16)
    rotate(module, range(40), max_seq_len=length)
    table = module.cos
    assert module.max_position_embeddings == len(table) == len(module.sin) == len(module.cos_sin_cache) == 40
    assert_matches(table, (torch.arange(40)[:, None] * frequencies(8).repeat(2)).cos())
    rotate(module, range(40), max_seq_len=length)
    rotate(module, range(4), max_seq_len=4)
    assert module.cos is table


def test_eager_table_costs_nothing_until_used_and_has_a_cap():
    module = AscendRotaryEmbedding(8, max_position_embeddings=10**6)
    rotate(module, [50_000])
    rotate(module, [999_999])
    assert len(module.cos) == 1024
    rotate(module, range(65_536))
    rotate(module, range(200_000))
    assert len(module.cos) == 65_536


def test_table_size_never_changes_a_value():
    small, large = AscendRotaryEmbedding(24), TorchairRotaryEmbedding(24, max_position_embeddings=50_000)
    assert torch.equal(rotate(small, [49_999]), rotate(large, [49_999]))


def test_cos_sin_cache_is_in_the_form_of_vllm():
    cache = AscendRotaryEmbedding(16, 8, 3000, dtype=torch.float16).cos_sin_cache
    angles = torch.arange(3000)[:, None] * frequencies(8)
    assert cache.dtype == torch.float16
    assert_matches(cache, torch.cat((angles.cos(), angles.sin()), dim=1), slack=3000 * 2**-23)


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"head_size": 0}, "head_size .* got 0"),
            ({"head_size": 10**9}, "head_size must be at most"),
            ({"rotary_dim": 5}, "even .* got 5"),
            ({"rotary_dim": 10}, "at most head_size 8, got 10"),
            ({"base": float("nan")}, "base .* got nan"),
            ({"dtype": torch.int8}, "got torch.int8"),
            ({"backend": "tpu"}, "'npu', got 'tpu'"),
            ({"scaling": "yarn"}, "mapping"),
            ({"scaling": {"rope_type": "spiral"}}, "'linear', 'dynamic', 'yarn'.* got 'spiral'"),
            ({"scaling": {"rope_type": "linear"}}, "needs 'factor'"),
            ({"scaling": {"factor": 4}}, "needs a rope_type"),
            ({"scaling": {"rope_type": "yarn", "factor": -1}}, "got -1"),
            ({"scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.9}}, "got 'attn_factor'"),
            ({"scaling": {"mrope_section": [1, 1, 1]}}, r"the 4 rotated pairs, got \[1, 1, 1\]"),
            ({"scaling": {"mrope_section": [5, -1, 0]}}, "at least 0, got -1"),
            ({"scaling": {"mrope_section": 4}}, "list of numbers, got 4"),
            ({"scaling": {"mrope_interleaved": True}}, "mrope_section must .* got None"),
            ({"scaling": {"type": "linear", "factor": 2, "alpha": 9}}, "'alpha' belongs to dynamic"),
            ({"rotary_dim": 8, "scaling": {"rope_dim": 4}}, "rotary_dim is 8.* implies 4"),
            ({"fixed_length": 0}, "fixed_length .* got 0"),
            ({"scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "4 entries, got 1"),
            ({"base": 100, "scaling": {"rope_theta": 200}}, "base is 100.* implies 200"),
            ({"rotary_dim": 8, "scaling": {"partial_rotary_factor": 0.5}}, "rotary_dim is 8.* implies 4"),
        ],
    )
    def test_construction(self, kind, options, message):
        with pytest.raises(ValueError, match=message):
            kind(**{"head_size": 8, **options})

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"positions": torch.tensor([0, -3])}, "negative, got -3"),
            ({"offsets": torch.tensor([-2, 0])}, "negative, got -2"),
            ({"positions": torch.tensor([0.5, 1])}, "integers, got torch.float32.* 0.5"),
            ({"positions": [0, 1]}, "got list"),
            ({"positions": torch.zeros(1, 1, 2, dtype=torch.long)}, r"got \[1, 1, 2\]"),
            ({"offsets": torch.arange(3)}, r"broadcast to \[2\], got \[3\]"),
            ({"query": torch.ones(3, 8)}, r"got \[3, 8\]"),
            ({"query": torch.ones(2, 12)}, r"got \[2, 12\]"),
            ({"key": torch.ones(2, 2, 4)}, r"key must .* got \[2, 2, 4\]"),
            ({"key": torch.ones(2, 8, dtype=torch.long)}, "got torch.int64"),
            ({"key": torch.ones(2, 8, device="meta")}, "key is on meta"),
        ],
    )
    def test_call(self, kind, changes, message):
        with pytest.raises(ValueError, match=message):
            kind(8)(**{"positions": torch.arange(2), "query": torch.ones(2, 8), **changes})

    def test_the_call_of_transformers(self, kind):
        hidden, ids = torch.ones(1, 2, 8), torch.arange(2)[None]
        for arguments, keywords in (
            ((ids,), {}),
            ((ids, "full_attention"), {}),
            ((), {"position_ids": ids}),
            ((ids,), {"layer_type": "full_attention"}),
        ):
            with pytest.raises((ValueError, TypeError), match=r"layers\.hf\.RotaryEmbedding\(config\)"):
                kind(8)(hidden, *arguments, **keywords)

    def test_one_token_after_a_good_one(self, kind):
        module, position, x = kind(8), torch.tensor([3]), torch.ones(1, 16)
        module(position, x, x)
        for bad in (torch.ones(1, 12), x.long(), x.to("meta")):
            with pytest.raises(ValueError, match="key"):
                module(position, x, bad)

    def test_rows_of_another_width(self, kind):
        with pytest.raises(ValueError, match=r"\[T, 8\].* \[2, 4\]"):
            kind(8).rotate(torch.ones(2, 8), None, torch.ones(2, 4), torch.ones(2, 4))


def test_a_huge_fixed_table_is_refused():
    with pytest.raises(ValueError, match="at most 16,777,216"):
        TorchairRotaryEmbedding(8, max_position_embeddings=10**12)


def test_a_function_transform_leaves_the_table_alone():
    module, positions, x = AscendRotaryEmbedding(8), torch.arange(2000), torch.randn(2000, 8)
    assert_matches(torch.func.grad(lambda x: module(positions, x)[0].square().sum())(x), 2 * x)
    assert torch.equal(rotate(module, range(2000)), rotate(AscendRotaryEmbedding(8), range(2000)))


def test_the_table_follows_buffers_that_a_wrapper_replaced():
    with torch.device("meta"):
        module = AscendRotaryEmbedding(8)
    for name, buffer in list(module.named_buffers()):
        setattr(module, name, torch.full_like(buffer, torch.nan, device="cpu"))
    assert torch.equal(rotate(module, range(9)), rotate(AscendRotaryEmbedding(8), range(9)))


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
@pytest.mark.parametrize("neox", [True, False])
def test_one_token_equals_the_same_token_among_others(shape, neox):
    module = AscendRotaryEmbedding(24, 16, is_neox_style=neox)
    query, key = torch.randn(2, 72).bfloat16(), torch.randn(2, 2, 24).bfloat16()
    for position in (0, 1023, 1024, 99_999):
        expected = module(torch.tensor([position, 0]), query, key)
        results = module(torch.full(shape, position), query[0].view(*shape, 72), key[0].view(*shape, 2, 24))
        assert all(torch.equal(x.flatten(), y[0].flatten()) for x, y in zip(results, expected, strict=True))
    with pytest.raises(ValueError, match="got -1"):
        module(torch.tensor([-1]), query[:1], key[:1])
