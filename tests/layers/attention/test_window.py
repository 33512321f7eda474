"""Window attention without a cache, against brute force."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layers import SlidingWindowAttention
from tests.support.attention import cases, expected, feed, qkv
from tests.support.oracles import assert_matches, operator_slack


@settings(max_examples=120)
@given(data=st.data())
def test_any_combination_of_options(backend, device, data):
    sizes = (1, 5, 16, 33, 64, 80)
    data.draw(cases(backend, sizes=sizes, longest=300 if backend in ("cpu", "reference") else 23)).check()


@settings(max_examples=40)
@given(data=st.data())
def test_gradients_equal_brute_force(backend, data):
    longest = 300 if backend == "reference" else 23
    data.draw(
        cases(backend, sizes=(3, 8), dtypes=[torch.float32], longest=longest, rarely=2)
    ).check_gradients()


def test_window_counts_the_query_itself(backend):
    layer = SlidingWindowAttention(4, 16, 4, num_kv_heads=2, backend=backend)
    query, key, _ = qkv(8)
    tensors = query * 0, key, torch.eye(8, 16)[None, :, None].repeat(1, 1, 2, 1)
    weights = torch.tensor([0, 0, 0, 0, 0.25, 0.25, 0.25, 0.25] + [0] * 8).expand(4, -1)
    assert_matches(layer(*tensors)[0, 7], weights)
    assert_matches(feed(layer, layer.new_cache(), tensors, [1] * 8)[0, 7], weights)


def test_heads_are_grouped_not_tiled(backend):
    query, key, value = qkv(3)
    value[:, :, 0], value[:, :, 1] = 0, 1
    output = SlidingWindowAttention(4, 16, 4, num_kv_heads=2, backend=backend)(query, key, value)
    assert_matches(output, torch.tensor([0.0, 0, 1, 1])[:, None].expand(1, 3, 4, 16))


@pytest.mark.parametrize("size", [64, 80, 96, 128, 192, 256])
def test_window_holds_in_prefill_at_every_head_size(backend, size):
    layer, tensors = (
        SlidingWindowAttention(4, size, 4, num_kv_heads=2, backend=backend),
        qkv(11, size, torch.bfloat16),
    )
    assert_matches(layer(*tensors), expected(layer, *tensors), slack=operator_slack(backend, tensors[2]))


def test_packed_documents_do_not_see_each_other(backend):
    layer, tensors = SlidingWindowAttention(4, 16, 4, num_kv_heads=2, backend=backend), qkv(6)
    packed = layer(*(x[0] for x in tensors), cu_seqlens=torch.tensor([0, 3, 6], dtype=torch.int32))
    assert_matches(packed[None, 3:], expected(layer, *(x[:, 3:] for x in tensors)))


def test_padding_stays_finite_through_two_layers_and_backward(backend):
    layer, mask = SlidingWindowAttention(2, 16, 4, backend=backend), torch.tensor([[0, 0, 1, 1]])
    x = torch.randn(1, 4, 2, 16, requires_grad=True)
    hidden = layer(x, x, x, key_mask=mask)
    output = layer(hidden, hidden, hidden, key_mask=mask)
    output.sum().backward()
    assert output.isfinite().all() and x.grad.isfinite().all()
    assert not output[:, :2].any() and not x.grad[:, :2].any() and x.grad[:, 2:].all()


def test_sink_takes_its_share(backend):
    layer, x = SlidingWindowAttention(1, 1, 4, learned_sinks=True, backend=backend), torch.ones(1, 1, 1, 1)
    with torch.no_grad():
        assert layer(x * 0, x, x).item() == pytest.approx(0.5)
    layer(x * 0, x, x).backward()
    assert layer.sinks.grad.item() == pytest.approx(-0.25)


def test_soft_cap_levels_large_scores(backend):
    layer = SlidingWindowAttention(1, 1, 4, softcap=1.0, backend=backend)
    output = layer(torch.ones(1, 1, 1), torch.tensor([10.0, 5.0]).view(2, 1, 1), torch.eye(2)[:, None])
    assert output.flatten().tolist() == pytest.approx([0.5, 0.5], abs=1e-4)


def test_huge_scores(backend):
    layer, (query, key, value) = (
        SlidingWindowAttention(4, 8, 9, num_kv_heads=2, scale=1.0, backend=backend),
        qkv(40, 8),
    )
    tensors = (query * 30).round(), (key * 30).round(), value  # whole numbers, so that the scores are exact
    assert_matches(layer(*tensors), expected(layer, *tensors))


def test_dropout_drops_weights_in_training_only(backend):
    layer = SlidingWindowAttention(1, 8, 4, dropout=0.25, backend=backend)
    zeros, value = torch.zeros(1, 600, 1, 8), torch.eye(8).repeat(75, 1)[None, :, None].requires_grad_()
    output = layer(zeros, zeros, value)
    weights = output[0, 3:, 0]
    assert_matches(weights[weights > 0], torch.full_like(weights[weights > 0], 0.25 / 0.75))
    assert (weights > 0).sum().item() / (597 * 4) == pytest.approx(0.75, abs=0.04)
    # The output is linear in the values, so this holds only if backward drops the same weights.
    assert_matches(
        (torch.autograd.grad(output.square().sum(), value)[0] * value).sum(), 2 * output.square().sum()
    )
    assert_matches(layer.eval()(zeros, zeros, value), expected(layer, zeros, zeros, value))


@pytest.mark.parametrize("window", [32, None])
def test_backward_keeps_no_scores(window):
    tensors, saved = [x.requires_grad_() for x in qkv(2000)], {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        SlidingWindowAttention(4, 16, window, num_kv_heads=2)(*tensors)
    output, log_sums = tensors[0].nbytes, tensors[0][..., 0].nbytes
    assert 0 < sum(saved.values()) <= sum(x.nbytes for x in tensors) + output + log_sums


def test_reference_work_is_linear_in_the_length():
    from torch.utils.flop_counter import FlopCounterMode

    def flops(tokens):
        with FlopCounterMode(display=False) as counter:
            SlidingWindowAttention(4, 16, 64, num_kv_heads=2, backend="reference")(*qkv(tokens))
        return counter.get_total_flops()

    assert flops(4096) < 4.2 * flops(1024)


def test_autocast_may_mix_dtypes(backend, device):
    layer, (query, key, value) = (
        SlidingWindowAttention(4, 8, 3, num_kv_heads=2, backend=backend),
        qkv(9, 8, torch.bfloat16),
    )
    with torch.autocast(device, torch.bfloat16):
        output = layer(query.float(), key.float(), value)
    assert output.dtype == torch.bfloat16
    assert_matches(output, expected(layer, query, key, value), slack=operator_slack(backend, value))


def test_no_tokens_and_meta_tensors():
    layer = SlidingWindowAttention(4, 16, 4, num_kv_heads=2)
    assert layer(*qkv(0)).shape == (1, 0, 4, 16)
    assert layer(*qkv(3, batch=0)).shape == (0, 3, 4, 16)
    assert layer(*(x.to("meta") for x in qkv(9))).shape == (1, 9, 4, 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window .* got 0"),
        ({"window": 2.5}, "got 2.5"),
        ({"num_kv_heads": 3}, "multiple of num_kv_heads 3, got 4"),
        ({"softcap": 0}, "softcap .* got 0"),
        ({"scale": float("inf")}, "got inf"),
        ({"dropout": 1}, "below 1, got 1"),
        ({"keep_first": -1}, "got -1"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        SlidingWindowAttention(4, 16, **options)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("num_kv_heads", 8, "multiple of num_kv_heads 8, got 4"), ("window", 0, "at least 1, got 0")],
)
def test_a_bad_setting_that_is_assigned_later(name, value, message):
    layer = SlidingWindowAttention(4, 16, 2)
    with pytest.raises(ValueError, match=message):
        setattr(layer, name, value)
        layer(torch.ones(1, 3, 4, 16), *torch.ones(2, 1, 3, layer.num_kv_heads, 16))


PACKED = {"query": torch.ones(3, 4, 16), "key": torch.ones(3, 2, 16), "value": torch.ones(3, 2, 16)}
TWO_ROWS = {name: x.expand(2, -1, -1, -1) for name, x in PACKED.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": torch.ones(1, 4, 3, 16)}, r"got \[1, 4, 3, 16\]"),
        ({"query": torch.ones(1, 5, 4, 16)}, "5 queries and 3 keys"),
        ({"key": torch.ones(2, 3, 2, 16)}, r"key must have shape \[1, S, 2, 16\]"),
        ({"value": torch.ones(1, 2, 2, 16)}, r"got \[1, 2, 2, 16\]"),
        ({"value": torch.ones(1, 3, 2, 16).half()}, "got torch.float16"),
        ({"value": None}, "got NoneType"),
        ({"key": torch.ones(1, 3, 2, 16, device="meta")}, "on meta"),
        ({"key_mask": torch.ones(1, 4)}, r"shape \[1, 3\]"),
        ({"key_mask": torch.tensor([[-torch.inf, 0, 0]])}, "got -inf"),
        ({"kept_query": torch.ones(1, 3, 4, 16)}, "needs keep_first"),
        ({**TWO_ROWS, "cu_seqlens": torch.tensor([0, 3])}, "needs packed"),
        ({**PACKED, "cu_seqlens": torch.tensor([1, 3])}, r"got tensor\(\[1, 3\]"),
        ({**PACKED, "cu_seqlens": torch.tensor([0, 9, 3])}, "rise from 0 to the 3 keys"),
        ({"cache": []}, "got list"),
    ],
)
def test_bad_calls(changes, message):
    arguments = dict(zip(("query", "key", "value"), qkv(3), strict=True))
    with pytest.raises(ValueError, match=message):
        SlidingWindowAttention(4, 16, 2, num_kv_heads=2)(**{**arguments, **changes})


def test_cu_seqlens_with_a_batch_of_one_row(backend):
    layer, tensors = SlidingWindowAttention(4, 16, 3, num_kv_heads=2, backend=backend), qkv(9)
    alone = [
        expected(layer, *parts) for parts in zip(*(x.split([4, 5], dim=1) for x in tensors), strict=True)
    ]
    assert_matches(layer(*tensors, cu_seqlens=torch.tensor([0, 4, 9])), torch.cat(alone, dim=1))


def test_one_graph_serves_every_length_in_inference(backend, graphs):
    layer = SlidingWindowAttention(4, 16, 5, num_kv_heads=2, backend=backend)
    compiled = torch.compile(layer, backend=graphs, fullgraph=True, dynamic=True)
    for tokens in range(10, 22):
        tensors = qkv(tokens)
        assert_matches(compiled(*tensors), expected(layer, *tensors))
    assert len(graphs.seen) <= 2  # the first compilation may start over once


def test_function_transforms_and_empty_backward(backend):
    layer, (query, key, value) = SlidingWindowAttention(4, 16, 5, num_kv_heads=2, backend=backend), qkv(140)
    gradient = torch.func.grad(lambda value: layer(query, key, value).sum())(value)
    assert_matches(
        gradient, torch.autograd.grad(expected(layer, query, key, value.requires_grad_()).sum(), value)[0]
    )
    assert not torch.autograd.grad(layer(query[:, :0], key, value).sum(), value)[0].any()


@pytest.mark.parametrize("padding", [0.0, -1e9, -torch.inf])
def test_an_additive_mask_is_refused_even_without_padding(graphs, padding):
    layer, tensors = SlidingWindowAttention(4, 16, num_kv_heads=2), qkv(3)
    compiled, additive = torch.compile(layer, backend=graphs, fullgraph=True), torch.tensor([[padding, 0, 0]])
    for run in (layer, compiled):
        with pytest.raises((ValueError, RuntimeError), match="key_mask must hold 1 for a real token"):
            run(*tensors, key_mask=additive)
        real = torch.tensor([[0.0, 1, 1]])
        assert_matches(run(*tensors, key_mask=real), expected(layer, *tensors, key_mask=real))
    assert not layer(*tensors, key_mask=torch.zeros(1, 3, dtype=torch.long)).any()
