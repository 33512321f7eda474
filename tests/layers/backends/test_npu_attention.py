"""Ascend's attention operators on the stand-in, on both sides of their limits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import PagedKV, SlidingWindowAttention
from layers.backends.npu import masks
from tests.support.attention import Case, cases, expected, heads, qkv
from tests.support.oracles import assert_matches, exact

INFER, FUSION = "npu_fused_infer_attention_score", "npu_fusion_attention"
SINKS = INFER + "_v2"


def operator_used(
    npu,
    size=128,
    value_size=None,
    count=4,
    kv_count=2,
    queries=9,
    dtype=torch.bfloat16,
    offsets=None,
    masked=False,
    **options,
):
    layer = SlidingWindowAttention(count, size, 4, num_kv_heads=kv_count, backend="npu", **options).to(dtype)
    length = 9 if offsets is None else offsets[-1]
    tensors = [
        heads(1, queries, count, size, dtype),
        *(heads(1, length, kv_count, n, dtype) for n in (size, value_size or size)),
    ]
    call = {} if offsets is None else {"cu_seqlens": torch.tensor(offsets)}
    if masked:
        call["key_mask"] = torch.arange(length)[None] % 2 == 0
    npu.last_call = "reference"
    case = Case(layer, tensors, call)
    case.check()
    tensors, call = case.arguments()
    with torch.no_grad():
        assert layer.explain(*tensors, **call).split("\n")[0] == f"uses {npu.last_call}"
    return npu.last_call


@pytest.mark.parametrize(
    ("chip", "call", "operator"),
    [
        *[("A3", {"size": size}, INFER) for size in (64, 80, 96, 128, 192, 256, 512)],
        ("A3", {"size": 528}, FUSION),
        ("A2", {"size": 72}, FUSION),
        ("A2", {"size": 768}, FUSION),
        ("A2", {"size": 769}, "reference"),
        ("A2", {"dtype": torch.float32}, FUSION),
        ("950", {}, INFER),
        ("950", {"learned_sinks": True}, INFER),
        ("310P", {"dtype": torch.float16}, "reference"),
        ("future", {}, "reference"),
        ("A3", {"size": 16, "count": 64, "kv_count": 1}, INFER),
        ("A3", {"size": 16, "count": 65, "kv_count": 1}, FUSION),
        ("A2", {"size": 16, "count": 256, "kv_count": 4}, INFER),
        ("A2", {"size": 16, "count": 257, "kv_count": 257}, "reference"),
        ("A3", {"size": 192, "value_size": 128}, INFER),
        ("A3", {"size": 192, "value_size": 128, "masked": True}, INFER),
        ("A3", {"size": 128, "value_size": 64}, INFER),
        ("A2", {"size": 192, "value_size": 128, "dtype": torch.float32}, FUSION),
        ("A2", {"size": 64, "value_size": 128}, "reference"),
        ("A3", {"queries": 1}, INFER),
        ("A3", {"queries": 1, "masked": True}, INFER),
        ("A3", {"queries": 3}, INFER),
        ("A3", {"causal": False}, INFER),
        ("A3", {"masked": True}, INFER),
        ("A2", {"masked": True, "dtype": torch.float32}, FUSION),
        ("A2", {"masked": True, "offsets": [0, 7, 9]}, "reference"),
        ("A2", {"softcap": 1.0}, "reference"),
        ("A3", {"keep_first": 1}, INFER),
        ("A3", {"keep_first": 2, "queries": 1, "masked": True}, INFER),
        ("A3", {"keep_first": 1, "offsets": [0, 7, 9]}, "reference"),
        ("A3", {"offsets": [0, 0, 7, 9]}, INFER),
        ("A3", {"offsets": [0, 8, 9], "queries": 2}, INFER),
        ("A3", {"offsets": [0, 7, 9], "size": 256}, FUSION),
        ("A3", {"offsets": [0, 7, 9], "size": 192}, FUSION),
        ("A3", {"offsets": [0, 7, 9], "size": 192, "value_size": 128}, INFER),
        ("A2", {"offsets": list(range(1001)), "queries": 1000, "size": 8}, FUSION),
        ("A2", {"offsets": list(range(1002)), "queries": 1001, "size": 8}, "reference"),
        ("A3", {"learned_sinks": True}, SINKS),
        ("A3", {"learned_sinks": True, "queries": 1}, SINKS),
        ("A3", {"learned_sinks": True, "size": 64, "kv_count": 4}, SINKS),
        ("A3", {"learned_sinks": True, "size": 64}, INFER),
        ("A3", {"learned_sinks": True, "size": 192}, INFER),
        ("A3", {"learned_sinks": True, "dtype": torch.float16}, INFER),
    ],
)
def test_operator_and_values(install_npu, chip, call, operator):
    assert operator_used(install_npu(chip), **call) == operator


def test_a_batch_has_a_limit(install_npu):
    install_npu("A3")
    layer = SlidingWindowAttention(1, 16, backend="npu")
    for rows, operator in ((65_536, INFER), (65_537, FUSION)):
        x = torch.zeros(rows, 1, 1, 16, dtype=torch.float16)
        assert layer.explain(x, x, x).startswith(f"uses {operator}\n")


def test_pages_of_narrower_values_are_copied(install_npu):
    npu, layer = install_npu("A3"), SlidingWindowAttention(2, 192, backend="npu")
    query, key, value = (heads(1, 5, 2, size, torch.float16) for size in (192, 192, 128))
    pools = [x.new_zeros(2, 128, *x.shape[2:]) for x in (key, value)]
    offsets = torch.tensor([0, 2, 5], device="cpu")
    cache = PagedKV(*pools, torch.tensor([[0], [1]], dtype=torch.int32), offsets.diff())
    output = layer(query[0], key[0], value[0], cache=cache, cu_seqlens=offsets)
    assert_matches(output[None], expected(layer, query, key, value, cu_seqlens=offsets))
    assert npu.used == {"npu_scatter_pa_kv_cache", INFER}


@settings(max_examples=150)
@given(data=st.data(), chip=st.sampled_from(["A2", "A3", "950"]))
def test_any_call_is_legal_and_right(install_npu, chip, data):
    install_npu(chip)
    data.draw(cases("npu", sizes=(64, 128, 192), longest=23, rarely=5)).check()


@pytest.mark.parametrize(("window", "causal"), [(None, True), (3, True), (6, False)])
def test_padding_gets_a_dense_mask_for_each_block_of_queries(install_npu, monkeypatch, window, causal):
    npu = install_npu("A3")
    monkeypatch.setattr(masks, "_MOST_QUERIES", 4)
    layer = SlidingWindowAttention(4, 16, window, num_kv_heads=2, causal=causal, keep_first=2, backend="npu")
    query, key, value = qkv(19, dtype=torch.float16, batch=2)
    Case(
        layer, [query[:, 2:], key, value], {"key_mask": torch.arange(19) >= torch.tensor([[9], [0]])}
    ).check()
    assert npu.used == {INFER}


@pytest.mark.parametrize(
    ("chip", "size", "masked", "used"),
    [
        ("A2", 192, False, {FUSION}),
        ("A3", 192, True, {FUSION}),
        ("A3", 576, False, set()),
        ("950", 576, False, {FUSION}),
    ],
)
def test_training_with_values_narrower_than_keys(install_npu, chip, size, masked, used):
    npu, layer = install_npu(chip), SlidingWindowAttention(2, size, 4, backend="npu")
    tensors = [heads(1, 9, 2, channels).requires_grad_() for channels in (size, size, 128)]
    case = Case(layer, tensors, {"key_mask": torch.arange(9)[None] > 2} if masked else {})
    weights = torch.randn(1, 9, 2, 128)
    wanted = torch.autograd.grad(case.expected(), tensors, exact(weights))
    for gradient, truth in zip(torch.autograd.grad(case.run(), tensors, weights), wanted, strict=True):
        assert_matches(gradient, truth)
    assert npu.used == used
