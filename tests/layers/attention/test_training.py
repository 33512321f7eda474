"""Attention with gradients: its operators, one graph for every length, and the corners of autograd."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from layers import SlidingWindowAttention
from layers.backends.custom_ops.attention import flattened
from layers.backends.ops import AttentionCall, Keys
from layers.cache.keep_first import find_kept
from tests.support.attention import Case, expected, heads, qkv
from tests.support.oracles import assert_matches, exact

EVERYTHING = {"num_kv_heads": 2, "softcap": 5.0, "learned_sinks": True, "keep_first": 3}
both = pytest.mark.parametrize("name", ["cpu", "reference"])


@both
@pytest.mark.parametrize("options", ["none", "all"])
def test_the_operators_are_well_formed(name, options):
    dtype = torch.float32 if options == "none" else torch.bfloat16
    query, key, value = (x.requires_grad_() for x in qkv(9, 8, dtype))
    call = AttentionCall(query, Keys(key, value), None, True, 0.3, None, 0.0, None, None, None)
    if options == "all":
        keys, bounds = Keys(key, value, torch.rand(1, 9) < 0.8), torch.tensor([0, 2, 9])
        kept = find_kept(keys, 2, bounds)
        kept = kept._replace(
            key=kept.key.detach().requires_grad_(), value=kept.value.detach().requires_grad_()
        )
        sinks, kept_query = torch.randn(4, requires_grad=True), torch.randn_like(query, requires_grad=True)
        dropout = 0.5 if name == "reference" else 0.0
        call = AttentionCall(
            query, keys._replace(kept=kept), 3, False, 0.3, 2.0, dropout, sinks, kept_query, bounds
        )
        call = call._replace(alibi_slopes=torch.rand(2, 4), window_ahead=2, with_lse=True)
    arguments = flattened(call)
    forward, backward = (
        getattr(torch.ops.ropewalk, f"train_attention_{name}{end}") for end in ("", "_backward")
    )
    torch.library.opcheck(forward, arguments)
    arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    output, *notes = forward(*arguments)
    torch.library.opcheck(backward, (torch.randn_like(output), notes, *arguments))


@both
def test_one_graph_serves_every_length_and_packing(name, graphs):
    layer = SlidingWindowAttention(4, 8, 5, **EVERYTHING, backend=name)
    compiled = torch.compile(layer, backend=graphs, fullgraph=True, dynamic=True)
    packings = [0, 3, 9, 20, 21, 37], [0, 129], [0, 128, 130], [0, 0, 1, 2], [0, 1, 2, 3, 4, 5, 6, 7]
    counts = set()
    for bounds in packings:
        options = {"key_mask": torch.rand(1, bounds[-1]) < 0.8, "cu_seqlens": torch.tensor(bounds).int()}
        Case(compiled, qkv(bounds[-1], 8), options).check_gradients()
        counts.add(len(graphs.seen))
    assert len(counts) == 1
    assert f"train_attention_{name}" in graphs.seen[-1].code
    options["cu_seqlens"][1] = 9
    with pytest.raises(ValueError, match="rise from 0 to the 7 keys"):
        Case(compiled, qkv(7, 8), options).check_gradients()


def test_one_graph_serves_dropout_and_draws_anew(graphs):
    layer = SlidingWindowAttention(4, 8, 5, num_kv_heads=2, dropout=0.5)
    twice = torch.compile(lambda *x: (layer(*x), layer(*x)), backend=graphs, fullgraph=True, dynamic=True)
    counts = set()
    for tokens in (20, 129, 300):
        query, key, value = qkv(tokens, 8)
        first, second = twice(query, key, value.requires_grad_())
        assert not torch.equal(first, second)
        # The output is linear in the values, so this holds only if backward drops the same weights.
        loss = first.square().sum()
        assert_matches((torch.autograd.grad(loss, value)[0] * value).sum(), 2 * loss)
        counts.add(len(graphs.seen))
    assert len(counts) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpointing_changes_nothing(reentrant, dropout):
    layer, results = SlidingWindowAttention(4, 8, 5, num_kv_heads=2, dropout=dropout), []
    for run in (layer, lambda *x: checkpoint(layer, *x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        tensors = [x.requires_grad_() for x in qkv(140, 8)]
        output = run(*tensors)
        output.square().sum().backward()
        results.append([output, *(x.grad for x in tensors)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@both
def test_second_derivatives_and_batched_gradients(name):
    layer, x = SlidingWindowAttention(2, 4, 3, **EVERYTHING, backend=name), heads(1, 7, 2, 4)

    def derivatives(attend, x):
        output = attend(x.requires_grad_(), x, x.sin())
        weights = torch.eye(output.numel(), dtype=x.dtype).view(-1, *output.shape)
        (jacobian,) = torch.autograd.grad(output, x, weights, is_grads_batched=True, retain_graph=True)
        (gradient,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return jacobian, gradient, *torch.autograd.grad(gradient.sin().sum(), x)

    truths = derivatives(lambda *tensors: expected(layer, *tensors), exact(x))
    for found, truth in zip(derivatives(layer, x), truths, strict=True):
        assert_matches(found, truth)


@both
def test_the_output_may_be_written_to_and_backward_may_run_in_any_mode(name):
    case = Case(SlidingWindowAttention(4, 8, 5, num_kv_heads=2, backend=name), qkv(9, 8), {})
    leaves, output = case.leaves(), case.run().mul_(2)
    truths = case.true_gradients(torch.full_like(output, 2))[1]
    loss = output.sum()
    for mode in (torch.autocast("cpu", torch.bfloat16), torch.inference_mode(), _Watching()):
        with mode:
            found = torch.autograd.grad(loss, leaves, retain_graph=True)
        for gradient, truth in zip(found, truths, strict=True):
            assert_matches(gradient, truth)


class _Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("keep_first", [0, 2, 10**6])
def test_the_reference_is_linear_in_the_number_of_packed_sequences(keep_first):
    layer = SlidingWindowAttention(
        4, 8, 4 if keep_first else None, keep_first=keep_first, backend="reference"
    )

    def allocated(sequences):
        x = torch.randn(8 * sequences, 4, 8, requires_grad=True)
        with torch.profiler.profile(profile_memory=True) as profile:
            layer(x, x, x, cu_seqlens=torch.arange(sequences + 1) * 8).sum().backward()
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert 0 < allocated(12) < 4.1 * allocated(3)


@both
@pytest.mark.parametrize("softcap", [1e-300, 1e-46, 1e-39, 1e29, 3e38, 1e39, 1e300])
def test_soft_caps_that_float32_cannot_hold(name, softcap):
    case = Case(SlidingWindowAttention(4, 8, 5, num_kv_heads=2, softcap=softcap, backend=name), qkv(9, 8), {})
    case.check()
    case.check_gradients()


@both
def test_sinks_and_scales_that_float32_cannot_hold(name):
    layer = SlidingWindowAttention(4, 8, 5, num_kv_heads=2, learned_sinks=True, backend=name)
    layer.sinks.data = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38])
    case = Case(layer, qkv(9, 8), {"key_mask": torch.arange(9)[None] > 1})
    leaves, output = case.leaves(), case.run()
    found = torch.autograd.grad(output.sum(), leaves)
    layer.sinks.data = torch.tensor([1e4, -1e4, 1e4, -1e4])
    truth, truths = case.true_gradients(torch.ones_like(output))
    for ours, theirs in zip((output, *found), (truth, *truths), strict=True):
        assert_matches(ours, theirs)

    layer, tensors = SlidingWindowAttention(4, 8, num_kv_heads=2, scale=1e39, backend=name), qkv(9, 8)
    with pytest.raises(
        ValueError, match=r"scale must be at most 3.4e\+38 with torch.float32 inputs, got 1e\+39"
    ):
        layer(*tensors)
    assert_matches(layer(*map(exact, tensors)), expected(layer, *tensors))
    with pytest.raises(ValueError, match="softcap must be a finite number"):
        SlidingWindowAttention(4, 8, softcap=10**400)


@both
@pytest.mark.parametrize("restores", [False, True])
def test_a_hook_that_casts_saved_tensors_must_restore_them(name, restores):
    layer = SlidingWindowAttention(4, 8, 5, num_kv_heads=2, backend=name)
    case = Case(layer, qkv(9, 8), {"cu_seqlens": torch.tensor([0, 4, 9])})
    leaves = case.leaves()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.double() if restores else x.half(), x.dtype),
        lambda packed: packed[0].to(packed[1]) if restores else packed[0],
    ):
        output = case.run()
    if not restores:
        with pytest.raises(ValueError, match=r"must come back with its dtype.*got \(torch.float16"):
            output.sum().backward()
        return
    truths = case.true_gradients(torch.ones_like(output))[1]
    for gradient, truth in zip(torch.autograd.grad(output.sum(), leaves), truths, strict=True):
        assert_matches(gradient, truth)
