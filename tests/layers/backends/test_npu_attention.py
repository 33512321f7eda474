"""Ascend's attention operators on the stand-in, on both sides of their limits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import SlidingWindowAttention
from tests.layers.attention.cases import Case, cases, expected, feed, heads, qkv
from tests.oracles import assert_matches, operator_slack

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
    bounds=None,
    masked=False,
    **options,
):
    layer = SlidingWindowAttention(count, size, 4, num_kv_heads=kv_count, backend="npu", **options).to(dtype)
    length = 9 if bounds is None else bounds[-1]
    tensors = [
        heads(1, queries, count, size, dtype),
        *(heads(1, length, kv_count, n, dtype) for n in (size, value_size or size)),
    ]
    call = {} if bounds is None else {"cu_seqlens": torch.tensor(bounds)}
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
        ("A3", {"size": 528}, "reference"),
        ("A3", {"size": 72}, "reference"),
        ("A2", {"size": 72}, FUSION),
        ("A2", {"size": 768}, FUSION),
        ("A2", {"size": 769}, "reference"),
        ("A2", {"dtype": torch.float32}, FUSION),
        ("950", {}, FUSION),
        ("310P", {"dtype": torch.float16}, "reference"),
        ("future", {}, "reference"),
        ("A3", {"size": 16, "count": 64, "kv_count": 1}, INFER),
        ("A3", {"size": 16, "count": 65, "kv_count": 1}, "reference"),
        ("A2", {"size": 16, "count": 256, "kv_count": 4}, INFER),
        ("A2", {"size": 16, "count": 257, "kv_count": 257}, "reference"),
        ("A3", {"size": 192, "value_size": 128}, INFER),
        ("A2", {"size": 128, "value_size": 64}, "reference"),
        ("A3", {"queries": 1}, INFER),
        ("A3", {"queries": 1, "masked": True}, INFER),
        ("A3", {"queries": 3}, INFER),
        ("A3", {"causal": False}, INFER),
        ("A2", {"masked": True}, "reference"),
        ("A2", {"softcap": 1.0}, "reference"),
        ("A2", {"keep_first": 1}, "reference"),
        ("A3", {"bounds": [0, 0, 7, 9]}, INFER),
        ("A3", {"bounds": [0, 8, 9], "queries": 2}, INFER),
        ("A3", {"bounds": [0, 7, 9], "size": 256}, "reference"),
        ("A2", {"bounds": [0, 7, 9], "size": 256}, FUSION),
        ("A2", {"bounds": list(range(1001)), "queries": 1000, "size": 8}, FUSION),
        ("A2", {"bounds": list(range(1002)), "queries": 1001, "size": 8}, "reference"),
        ("A3", {"learned_sinks": True}, SINKS),
        ("A3", {"learned_sinks": True, "queries": 1}, SINKS),
        ("A3", {"learned_sinks": True, "size": 64, "kv_count": 4}, SINKS),
        ("A3", {"learned_sinks": True, "size": 64}, "reference"),
        ("A3", {"learned_sinks": True, "size": 192}, "reference"),
        ("A3", {"learned_sinks": True, "dtype": torch.float16}, "reference"),
    ],
)
def test_operator_and_values(install_npu, chip, call, operator):
    assert operator_used(install_npu(chip), **call) == operator


@settings(max_examples=150)
@given(data=st.data(), chip=st.sampled_from(["A2", "A3", "950"]))
def test_any_call_is_legal_and_right(install_npu, chip, data):
    install_npu(chip)
    data.draw(cases("npu", sizes=(64, 128, 192), longest=23, rarely=5)).check()


@pytest.mark.parametrize("window", [5, None])
def test_decode_reads_the_cache_where_it_lies(install_npu, window):
    npu, tensors = install_npu("A3"), qkv(40, 64, torch.float16, batch=2)
    layer = SlidingWindowAttention(4, 64, window, num_kv_heads=2, backend="npu")
    output = feed(layer, layer.new_cache(), tensors, [7] + [1] * 33)
    assert npu.last_call == INFER
    assert_matches(output, expected(layer, *tensors), slack=operator_slack("npu", tensors[2]))
