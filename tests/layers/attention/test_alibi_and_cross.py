"""ALiBi and cross-attention in the module, together with its other options."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import SlidingWindowAttention
from tests.support.attention import Case, cases, expected, feed, heads, qkv
from tests.support.oracles import assert_matches

SLOPES = [0.3, 0.11, 0.07, 0.0]


@pytest.mark.parametrize("name", ["cpu", "reference"])
@settings(max_examples=15)
@given(data=st.data())
def test_alibi_with_any_options(name, data):
    case = data.draw(cases(name, sizes=(5, 16), dtypes=[torch.float32], longest=70))
    case.layer.alibi_slopes = torch.rand(case.layer.num_heads) / 4
    case.check()
    case.check_gradients()


@pytest.mark.parametrize("options", [{}, {"window": 4, "keep_first": 2, "alibi_slopes": SLOPES}])
def test_more_queries_than_keys(backend, options):
    layer = SlidingWindowAttention(
        4, 16, num_kv_heads=2, causal=False, learned_sinks=True, backend=backend, **options
    )
    tensors = [heads(2, 30, 4, 16), *qkv(9, batch=2)[1:]]
    Case(layer, tensors, {"key_mask": torch.rand(2, 9) < 0.7}).check_gradients()


def test_a_kept_query_without_a_window_has_a_gradient_of_zero(backend):
    layer = SlidingWindowAttention(4, 16, num_kv_heads=2, keep_first=2, backend=backend)
    Case(layer, qkv(3), {"kept_query": heads(1, 3, 4, 16)}).check_gradients()


def test_no_keys_give_zeros():
    layer, tensors = SlidingWindowAttention(4, 16, num_kv_heads=2, causal=False), [qkv(3)[0], *qkv(0)[1:]]
    assert torch.equal(layer(*tensors), torch.zeros(1, 3, 4, 16))
    assert layer.explain(*tensors) == "uses no operator: there are no keys"


def test_alibi_over_a_cache(backend):
    layer = SlidingWindowAttention(
        4, 16, 6, num_kv_heads=2, keep_first=2, alibi_slopes=SLOPES, backend=backend
    )
    tensors = qkv(50, batch=2)
    assert_matches(feed(layer, layer.new_cache(), tensors, [3, 1, 40, 1, 1, 4]), expected(layer, *tensors))


def test_the_slopes_survive_casts_and_the_meta_device():
    with torch.device("meta"):
        layer = SlidingWindowAttention(4, 8, alibi_slopes=SLOPES)
    layer = layer.to("meta").to_empty(device="cpu").bfloat16()
    assert torch.equal(layer.alibi_slopes, torch.tensor(SLOPES)) and not layer.state_dict()


@pytest.mark.parametrize(
    ("slopes", "message"),
    [
        (SLOPES[:3], r"shape \[4\], got \[3\]"),
        (torch.ones(1, 4), "one float for each head"),
        (torch.ones(4, requires_grad=True), "cannot learn"),
        (torch.ones(4, device="meta"), "pass a list"),
    ],
)
def test_bad_slopes(slopes, message):
    with pytest.raises(ValueError, match=message):
        SlidingWindowAttention(4, 8, alibi_slopes=slopes)


def test_packed_queries_each_need_a_key():
    layer = SlidingWindowAttention(4, 16, num_kv_heads=2, causal=False)
    with pytest.raises(ValueError, match="5 queries and 3 keys"):
        layer(qkv(5)[0], *qkv(3)[1:], cu_seqlens=torch.tensor([0, 3]))
