"""Attention over a caller's pages, against brute force."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import PagedKV, SlidingWindowAttention
from tests.support.attention import DTYPES, expected, heads, qkv
from tests.support.oracles import assert_matches
from tests.support.pages import LAYOUTS, Scene


@st.composite
def scenes(draw, backend, sizes):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    torch.manual_seed(draw(st.integers(0, 999)))
    kv_heads, level = pick(1, 2), pick(None, None, 1, 3)
    layer = SlidingWindowAttention(
        kv_heads * pick(1, 3, 8), pick(*sizes), pick(None, 1, 5, 40, 150), num_kv_heads=kv_heads,
        softcap=pick(None, None, 0.7), learned_sinks=pick(False, False, True), backend=backend,
    )  # fmt: skip
    if layer.sinks is not None:
        torch.nn.init.normal_(layer.sinks)
    rows = [(pick(0, 1, 16, 37, 210), level or pick(0, 1, 1, 4, 27)) for _ in range(pick(1, 2, 4))]
    rows[0] = rows[0][0], rows[0][1] or 1
    dtype = pick(*DTYPES)
    scene = Scene(
        layer, rows, pick(1, 3, 16, 128), pick(*LAYOUTS), dtype, pick(dtype, dtype, torch.float16),
        pick(None, None, *sizes), pick(torch.int32, torch.int64),
    )  # fmt: skip
    return scene, level is None or pick(True, False)


@settings(max_examples=50)
@given(data=st.data())
def test_any_mix_of_prefills_and_decodes(backend, data):
    scene, packed = data.draw(scenes(backend, (5, 16, 72)))
    tensors, options = scene.arguments(packed)
    if backend == "cpu":
        assert scene.layer.explain(*tensors, **options) == "uses native attention"
    scene.check(scene.layer(*tensors, **options))
    scene.check(scene.layer(tensors[0], None, None, **options))


def scene_of(backend=None, rows=((9, 1), (0, 6), (21, 3)), **options):
    return Scene(SlidingWindowAttention(4, 16, 8, num_kv_heads=2, backend=backend, **options), rows)


def test_only_the_new_tokens_are_written(backend):
    scene = scene_of(backend)
    before, (tensors, options) = scene.cache.value_pages.clone(), scene.arguments()
    scene.layer.explain(*tensors, **options)
    torch.testing.assert_close(scene.cache.value_pages, before, equal_nan=True)
    scene.layer(*tensors, **options)
    places = [(row, j) for row, (cached, new) in enumerate(scene.rows) for j in range(cached, cached + new)]
    for (row, j), value in zip(places, tensors[2], strict=True):
        before[scene.cache.block_table[row, j // 4], j % 4] = value
    torch.testing.assert_close(scene.cache.value_pages, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_no_history_is_copied(name):
    layer = SlidingWindowAttention(4, 128, num_kv_heads=2, backend=name)
    pages = torch.randn(2, 256, 16, 2, 128)
    cache = PagedKV(*pages, torch.randperm(256)[None], torch.tensor([4096]))
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(heads(1, 1, 4, 128), None, None, cache=cache)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < pages.nbytes / 20


@pytest.mark.parametrize("name", ["reference", "cpu"])
def test_one_graph_serves_any_lengths_and_checks_the_table(graphs, name):
    scene = scene_of(name)
    compiled = torch.compile(scene.layer, backend=graphs, fullgraph=True)
    for rows in (((9, 1), (0, 6), (21, 3)), ((20, 4), (3, 5), (0, 1))):
        scene = Scene(scene.layer, rows)
        tensors, options = scene.arguments()
        scene.check(compiled(*tensors, **options))
    assert len(graphs.seen) == 1
    scene.cache.block_table[1, 1] = -1
    with pytest.raises(ValueError, match=r"block_table\[1, 1\]"):
        compiled(*tensors, **options)


def with_entry(cache, name, place, value):
    tensor = getattr(cache, name).clone()
    tensor[place] = value
    return {name: tensor}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: with_entry(c, "block_table", (2, 5), 21), r"block_table\[2, 5\] .* 0 to 20, got 21"),
        (lambda c: with_entry(c, "block_table", (2, 3), -1), r"block_table\[2, 3\] .* got -1"),
        (lambda c: {"block_table": c.block_table.long() + 2**32}, "must be a page"),
        (lambda c: with_entry(c, "lengths", 1, 5), r"lengths\[1\] .* 6 queries .* got 5"),
        (lambda c: with_entry(c, "lengths", 0, 29), "28 tokens .* got 29"),
        (lambda c: {"lengths": c.lengths[:2]}, r"lengths must have shape \[3\], got \[2\]"),
        (lambda c: {"lengths": c.lengths.tolist()}, "int32 or int64 tensor, got list"),
        (lambda c: {"block_table": c.block_table.float()}, "got torch.float32"),
        (lambda c: {"block_table": c.block_table[:, 0]}, r"\[3, most pages\]"),
        (lambda c: {"key_pages": c.key_pages[0]}, r"got torch.float32 of shape \[4, 2, 16\]"),
        (lambda c: {"key_pages": c.key_pages.mT.contiguous().mT}, "adjacent channels"),
        (lambda c: {"key_pages": c.key_pages[..., :8]}, "2 KV heads of 16"),
        (lambda c: {"value_pages": c.value_pages[..., :8]}, "values of 16"),
        (lambda c: {"value_pages": c.value_pages[1:]}, "like key_pages"),
        (lambda c: {"value_pages": c.value_pages.half()}, "got torch.float16"),
        (lambda c: {"key_pages": c.key_pages.clone().requires_grad_()}, "for inference"),
    ],
)
def test_bad_pages_are_refused_and_nothing_is_written(change, message):
    scene = scene_of()
    (tensors, options), before = scene.arguments(), scene.cache.key_pages.clone()
    with pytest.raises(ValueError, match=message):
        scene.layer(*tensors, **{**options, "cache": dataclasses.replace(scene.cache, **change(scene.cache))})
    torch.testing.assert_close(scene.cache.key_pages, before, equal_nan=True)


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"keep_first": 2}, {}, "keep_first=2"),
        ({"causal": False}, {}, "causal=True"),
        ({}, {"key_mask": torch.ones(10)}, "no key_mask"),
        ({}, {"cu_seqlens": torch.tensor([0, 1, 7, 9])}, "rise from 0 to the 10 queries"),
        ({}, {"value": None}, "value must be a floating-point tensor"),
    ],
)
def test_an_option_that_pages_cannot_have_is_refused(settings, changes, message):
    scene = scene_of(**settings)
    tensors, options = scene.arguments()
    with pytest.raises(ValueError, match=message):
        scene.layer(**{**dict(zip(("query", "key", "value"), tensors, strict=True)), **options, **changes})


def test_a_lazily_negated_table():
    layer, table = SlidingWindowAttention(4, 16, num_kv_heads=2), torch.tensor([[7, 3]]).int()
    query, pages = heads(1, 1, 4, 16), torch.randn(2, 8, 4, 2, 16)
    output = layer(query, None, None, cache=PagedKV(*pages, torch._neg_view(-table), torch.tensor([6])))
    assert_matches(output, expected(layer, query, *pages[:, table[0]].flatten(1, 2)[:, None, :6]))


def test_alibi_over_pages(backend):
    layer = SlidingWindowAttention(
        4, 16, 6, num_kv_heads=2, alibi_slopes=[0.3, 0.1, 0.05, 0], backend=backend
    )
    tensors, pages = qkv(9), torch.zeros(2, 3, 4, 2, 16)
    cache = PagedKV(*pages, torch.tensor([[2, 0, 1]]), torch.tensor([9]))
    assert_matches(layer(*tensors, cache=cache), expected(layer, *tensors))
