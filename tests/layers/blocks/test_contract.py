"""The call that all mixers share. The truth is each sequence alone, in one call of the reference."""

import copy
import re
from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import AscendRotaryEmbedding, PagedKV, TorchairRotaryEmbedding
from tests.support.blocks import FIVE, MIXERS, SIZE, assert_same, full_loss, gradients

each_mixer = pytest.mark.parametrize("name", MIXERS)


@pytest.fixture
def pair(name, backend):
    """The block on each backend, and its twin on the reference."""
    block, twin = (MIXERS[name](backend=each).requires_grad_(False) for each in (backend, "reference"))
    twin.load_state_dict(block.state_dict())
    return block, twin


def alone(twin, hidden, mask):
    expected = torch.zeros_like(hidden)
    for row, real in enumerate(mask):
        expected[row, real] = twin(hidden[row, real])
    return expected


def holey(rows, tokens):
    mask = torch.rand(rows, tokens) < 0.7
    mask[0, :4] = mask[-1, -3:] = False
    return mask


@each_mixer
def test_a_token_sees_earlier_tokens_and_no_later_one(pair):
    block, twin = pair
    hidden = torch.randn(2, 20, SIZE)
    output = block(hidden)
    assert_same(output, twin(hidden))
    assert_same(output[:, :13], twin(hidden[:, :13]))
    assert not torch.allclose(output[:, 13:], twin(hidden[:, 13:]), atol=1e-3)


@each_mixer
def test_a_cache_with_rewind_select_and_clone(pair):
    block, twin = pair
    hidden, cache = torch.randn(2, 22, SIZE), block.new_cache(rollback=4)
    expected = twin(hidden)
    assert_same(
        torch.cat([block(x, cache=cache) for x in hidden[:, :15].split([9, 1, 5], 1)], 1), expected[:, :15]
    )
    block(torch.randn(2, 2, SIZE), cache=cache)
    cache.rewind(4)
    other = cache.clone()
    cache.select([1, 1, 0])
    assert_same(block(hidden[[1, 1, 0], 13:], cache=cache), expected[[1, 1, 0], 13:])
    assert_same(block(hidden[:, 13:14], cache=other), expected[:, 13:14])
    assert (cache.length, other.length) == (22, 14)


@each_mixer
@pytest.mark.parametrize("cached", [False, True])
def test_padding_changes_nothing_and_gives_zeros(pair, cached):
    block, twin = pair
    mask = holey(3, 18)
    hidden = torch.randn(3, 18, SIZE).where(mask[..., None], torch.nan)
    cache, sizes = (block.new_cache(), [3, 11, 1, 3]) if cached else (None, [18])
    calls = zip(hidden.split(sizes, 1), mask.long().split(sizes, 1), strict=True)
    assert_same(
        torch.cat([block(x, cache=cache, key_mask=m) for x, m in calls], 1), alone(twin, hidden, mask)
    )


@each_mixer
def test_packed_sequences_never_see_each_other(pair):
    block, twin = pair
    lengths = [3, 0, 15, 1, 9]
    hidden, cu_seqlens = torch.randn(28, SIZE), torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    expected = torch.cat([twin(x) for x in hidden.split(lengths)])
    assert_same(block(hidden, cu_seqlens=cu_seqlens), expected)
    assert_same(block(hidden[None], cu_seqlens=cu_seqlens), expected[None])


@each_mixer
@settings(max_examples=8)
@given(st.lists(st.integers(0, 14), min_size=1, max_size=6), st.booleans(), st.integers(0, 99))
def test_packed_training_equals_training_on_each_sequence(name, lengths, masked, seed):
    torch.manual_seed(seed)
    lengths[0] += 1
    block, hidden = MIXERS[name](), torch.randn(sum(lengths), SIZE, requires_grad=True)
    real = (torch.rand(len(hidden)) < (0.7 if masked else 1)).index_fill(0, torch.tensor(0), True)
    cu_seqlens, weights = torch.tensor([0, *accumulate(lengths)]), torch.randn(int(real.sum()), SIZE)
    actual = block(hidden, cu_seqlens=cu_seqlens, key_mask=real if masked else None)[real]
    expected = torch.cat(
        [block(x[m]) for x, m in zip(hidden.split(lengths), real.split(lengths), strict=True)]
    )
    assert_same(actual, expected)
    assert_same(*(gradients((x * weights).mean(), block, hidden) for x in (actual, expected)))


@each_mixer
@settings(max_examples=8)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from([None, 64]))
def test_any_split_into_calls(name, sizes, max_length):
    torch.manual_seed(0)
    block, hidden = MIXERS[name]().requires_grad_(False), torch.randn(2, sum(sizes), SIZE)
    cache = block.new_cache(max_length=max_length)
    assert_same(torch.cat([block(x, cache=cache) for x in hidden.split(sizes, 1)], 1), block(hidden))


@pytest.mark.parametrize("name", [name for name in MIXERS if name != "windowed"])  # kept tokens do not move
def test_only_the_distances_between_positions_count(name):
    block, hidden = MIXERS[name]().requires_grad_(False), torch.randn(2, 17, SIZE)
    shifted, expected = torch.arange(17) + torch.tensor([[7], [40]]), block(hidden)
    assert_same(block(hidden, positions=shifted), expected)
    assert_same(block(hidden, positions=shifted[0]), expected)
    packed = block(hidden.flatten(0, 1), positions=shifted.flatten(), cu_seqlens=torch.tensor([0, 17, 34]))
    assert_same(packed, expected.flatten(0, 1))
    mask, cache = holey(2, 17), block.new_cache()
    calls = zip(
        *(x.split([7, 1, 9], 1) for x in (hidden, mask, mask.cumsum(1) + shifted[:, :1])), strict=True
    )
    outputs = [block(x, cache=cache, key_mask=m, positions=where) for x, m, where in calls]
    assert_same(torch.cat(outputs, 1), alone(block, hidden, mask))
    assert torch.equal(block(hidden, positions=2 * shifted), expected) == (name == "delta")


@pytest.mark.parametrize("name", FIVE[:-1])
def test_one_rotary_module_of_either_class_serves_many_blocks(name):
    hidden, state = torch.randn(2, 11, SIZE), MIXERS[name](rotary=AscendRotaryEmbedding(16)).state_dict()
    rotary, outputs = TorchairRotaryEmbedding(16), []
    for each in (rotary, rotary, AscendRotaryEmbedding(16), AscendRotaryEmbedding(16, base=3.0)):
        block = MIXERS[name](rotary=each)
        block.load_state_dict(state)
        outputs.append(block(hidden))
    assert_same(outputs[:2], [outputs[2]] * 2)
    assert not torch.allclose(outputs[2], outputs[3], atol=1e-4)


@pytest.mark.parametrize("name", ["grouped", "delta"])  # one takes boundaries, and one takes buckets
def test_a_graph_takes_packed_tokens_and_a_mask(name, graphs):
    block, hidden = MIXERS[name](), torch.randn(20, SIZE)
    compiled = torch.compile(full_loss, backend=graphs, fullgraph=True)
    for cu_seqlens in ([0, 2, 17, 20], [0, 7, 13, 20]):
        options = {"cu_seqlens": torch.tensor(cu_seqlens), "key_mask": torch.rand(20) < 0.8}
        assert_same(*(gradients(run(block, hidden, **options), block) for run in (compiled, full_loss)))
    assert len(graphs.seen) == 1


@pytest.mark.parametrize("name", FIVE)
@torch.no_grad()
def test_compiled_decoding_over_a_fixed_cache(name, graphs):
    block, hidden = MIXERS[name](), torch.randn(2, 14, SIZE)
    cache, compiled = block.new_cache(max_length=32), torch.compile(block, backend=graphs, fullgraph=True)
    outputs = [
        block(hidden[:, :8], cache=cache),
        *(compiled(x, cache=cache) for x in hidden[:, 8:].split(1, 1)),
    ]
    assert_same(torch.cat(outputs, 1), block(hidden))
    # Two plan their steps on the host, and a second graph then takes the length as a symbol.
    assert len(graphs.seen) == (2 if name in ("indexed", "delta") else 1)


@each_mixer
@torch.no_grad()
def test_explain_names_the_operators_and_leaves_the_cache(name):
    block, hidden = MIXERS[name](), torch.randn(1, 9, SIZE)
    cache = block.new_cache()
    block(hidden[:, :8], cache=cache)
    text = block.explain(hidden[:, 8:], cache=cache)
    assert re.search("(attention|delta rule): uses native", text) and "linear: uses native linear" in text
    assert_same(block(hidden[:, 8:], cache=cache), block(hidden)[:, 8:])


@pytest.mark.parametrize("name", FIVE)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": torch.ones(2, 3, 5)}, r"hidden must have 32 channels .* \[2, 3, 5\]"),
        ({"hidden": torch.ones(2, 3, SIZE).long()}, "hidden must be a floating-point tensor"),
        ({"hidden": torch.ones(2, 1, 3, SIZE)}, r"hidden must be \[B, S, hidden_size\]"),
        ({"hidden": torch.ones(3, 3, SIZE)}, "rows|batch"),
        ({"positions": torch.arange(4)}, r"positions must be \[3\] or \[2, 3\], got \[4\]"),
        ({"positions": torch.ones(3)}, "positions must be a tensor of integers"),
        ({"key_mask": torch.ones(2, 4)}, r"key_mask must have shape \[2, 3\]"),
        ({"key_mask": torch.full((2, 3), 2)}, "key_mask must hold 1"),
        ({"cu_seqlens": torch.tensor([0, 6])}, "a cache cannot be used with cu_seqlens"),
        ({"cu_seqlens": torch.tensor([0, 6]), "cache": None}, "a batch of one row"),
        ({"hidden": torch.ones(5, SIZE), "cu_seqlens": torch.tensor([0, 6]), "cache": None}, "must rise"),
        ({"cache": object.__new__(PagedKV)}, "got a PagedKV"),
        ({"cache": []}, "cache must be a KVCache"),
        ({"hidden": torch.ones(2, 3, SIZE, requires_grad=True)}, "a cache is for inference"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_cache(name, options, message):
    block, hidden = MIXERS[name]().requires_grad_(False), torch.randn(2, 9, SIZE)
    cache = block.new_cache()
    block(hidden[:, :6], cache=cache)
    with pytest.raises(ValueError, match=message):
        block(**{"hidden": hidden[:, 6:], "cache": cache, **options})
    assert_same(copy.deepcopy(block)(hidden[:, 6:], cache=cache), block(hidden)[:, 6:])


@each_mixer
@torch.no_grad()
def test_the_cache_of_another_block_is_refused(name):
    block, hidden = MIXERS[name](), torch.randn(1, 9, SIZE)
    for other in MIXERS.keys() - {name}:
        owner = MIXERS[other]()
        cache = owner.new_cache()
        with pytest.raises(ValueError, match="cache"):
            block(hidden, cache=cache)
        assert_same(owner(hidden, cache=cache), owner(hidden))
