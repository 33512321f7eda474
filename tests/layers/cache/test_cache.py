"""The cache: any split equals a full pass, through rewinds, selections, clones and compilation."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from layers import SlidingWindowAttention
from layers.backends.common.page_format import page_format
from layers.cache.protocol import open_step
from tests.support.attention import expected, feed, heads, qkv
from tests.support.oracles import assert_matches, operator_slack


def layer_of(window, backend=None, size=16, **options):
    return SlidingWindowAttention(4, size, window, num_kv_heads=2, backend=backend, **options)


def page_size(backend):
    return page_format(backend, torch.get_default_device()).size


@pytest.mark.parametrize("sizes", [[13], [3, 1, 1, 8], [4, 4, 5], [1] * 13, [30, 1, 14, 13, 1]])
def test_any_split_equals_a_full_pass(backend, sizes):
    layer, tensors = layer_of(4, backend), qkv(sum(sizes))
    cache = layer.new_cache()
    assert_matches(feed(layer, cache, tensors, sizes), expected(layer, *tensors))
    assert cache.length == sum(sizes)
    assert cache.nbytes == page_size(backend) * 2 * 2 * 16 * 4  # one page of keys and values


@pytest.mark.parametrize("first", [10, 45])
def test_rewind_then_go_on(backend, first):
    layer, tensors = layer_of(4, backend), qkv(first + 4)
    cache = layer.new_cache(rollback=3)
    feed(layer, cache, [x[:, :-1] for x in tensors], [first, 3])
    cache.rewind(2)
    kept = [torch.cat((x[:, : first + 1], x[:, -1:]), dim=1) for x in tensors]
    assert_matches(layer(*(x[:, -1:] for x in tensors), cache=cache), expected(layer, *kept)[:, -1:])
    assert cache.length == first + 2


def test_left_padded_rows_equal_their_solo_runs(backend):
    layer, tensors = layer_of(4, backend), qkv(17, batch=2)
    mask = torch.arange(17) >= torch.tensor([[7], [0]])
    output = feed(layer, layer.new_cache(), tensors, [9] + [1] * 8, mask)
    for row, start in enumerate((7, 0)):
        assert_matches(output[row, None, start:], expected(layer, *(x[row, None, start:] for x in tensors)))


def test_cache_beside_a_brute_force_model(backend):
    class Machine(RuleBasedStateMachine):
        @initialize(
            window=st.sampled_from([None, 1, 3, 16, 20]), rollback=st.sampled_from([0, 2, 13]),
            keep_first=st.sampled_from([0, 3]), max_length=st.sampled_from([None, 90]),
            sinks=st.booleans(), dtype=st.sampled_from([torch.float32, torch.float16]),
        )  # fmt: skip
        def start(self, window, rollback, keep_first, max_length, sinks, dtype):
            torch.manual_seed(0)
            self.layer = layer_of(window, backend, keep_first=keep_first, learned_sinks=sinks)
            # Every backend starts equally near the end of its first page, where a small ring goes round.
            ahead = page_size(backend) - 16
            max_length = max_length and max_length + ahead
            self.cache = self.layer.new_cache(rollback=rollback, max_length=max_length)
            self.rollback, self.limit = rollback, max_length if window is None else None
            tensors, self.peak = qkv(ahead, 16, dtype, batch=2), ahead
            self.layer(*tensors, cache=self.cache)
            self.history = [*tensors[1:], torch.ones(2, ahead, dtype=torch.bool)]

        @property
        def length(self):
            return self.history[0].shape[1]

        @rule(tokens=st.sampled_from([1, 1, 2, 5, 14, 37]), masked=st.booleans())
        def feed(self, tokens, masked):
            batch, _, _, size = self.history[0].shape
            query, key, value = qkv(tokens, size, self.history[0].dtype, batch)
            mask = torch.rand(batch, tokens) < (0.6 if masked else 2)
            slack = operator_slack(backend, torch.cat((self.history[1], value), dim=1).nan_to_num())
            key[~mask] = value[~mask] = torch.nan
            kept = {"kept_query": torch.randn_like(query)} if self.layer.keep_first else {}
            call = {"cache": self.cache, "key_mask": mask if masked else None, **kept}
            if self.limit is not None and self.length + tokens > self.limit:
                with pytest.raises(ValueError, match=f"max_length {self.limit}"):
                    self.layer(query, key, value, **call)
                return
            self.history = [
                torch.cat(pair, dim=1) for pair in zip(self.history, (key, value, mask), strict=True)
            ]
            self.peak = max(self.peak, self.length)
            truth = expected(self.layer, query, *self.history[:2], key_mask=self.history[2], **kept)
            assert_matches(self.layer(query, key, value, **call), truth, slack=slack)

        @rule(n=st.sampled_from([0, 1, 2, 5, 13, 30]))
        def rewind(self, n):
            earliest = 0 if self.layer.window is None else max(0, self.peak - self.rollback)
            if self.length - n < earliest:
                with pytest.raises(ValueError, match=f"cannot rewind {n}"):
                    self.cache.rewind(n)
            else:
                self.cache.rewind(n)
                self.history = [x[:, : self.length - n] for x in self.history]

        @precondition(lambda self: self.peak > 0)
        @rule(picks=st.lists(st.integers(0, 5), min_size=1, max_size=3))
        def select(self, picks):
            rows = [pick % len(self.history[0]) for pick in picks]
            self.cache.select(rows)
            self.history = [x[rows] for x in self.history]

        @rule()
        def clone_and_spoil_the_original(self):
            original, self.cache = self.cache, self.cache.clone()
            if self.limit is None:
                batch, _, _, size = self.history[0].shape
                self.layer(*qkv(40, size, self.history[0].dtype, batch), cache=original)

        @invariant()
        def is_bounded(self):
            assert self.cache.length == self.length
            if self.layer.window is not None:
                batch, _, kv_heads, size = self.history[0].shape
                token_bytes = batch * (2 * kv_heads * size * self.history[0].element_size() + 8)
                slots = self.layer.window + self.rollback + self.layer.keep_first + page_size(backend) - 1
                assert self.cache.nbytes <= slots * token_bytes

    examples = 20 if backend in ("cuda", "npu") else 40  # their long first pages take time
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=20))


@pytest.mark.parametrize("window", [None, 9000])
def test_storage_grows_in_amortised_steps(window):
    layer, tensors = layer_of(window), qkv(12_000)
    cache, sizes = layer.new_cache(), set()
    mask = torch.rand(1, 12_000) < 0.9
    for *chunk, real in zip(*(x.split(100, dim=1) for x in (*tensors, mask)), strict=True):
        output = layer(*chunk, cache=cache, key_mask=real)
        sizes.add(cache.nbytes)
    assert len(sizes) <= 11
    assert_matches(output[:, -2:], expected(layer, tensors[0][:, -2:], *tensors[1:], key_mask=mask))


def test_places_for_kept_tokens_grow_through_masks_and_a_failed_step(backend, monkeypatch):
    monkeypatch.setattr("layers.cache.manager._FIRST_KEPT", 2)
    layer, tensors, mask = layer_of(3, backend, keep_first=21), qkv(50, batch=2), torch.rand(2, 50) < 0.7
    cache = layer.new_cache()
    first = feed(layer, cache, [x[:, :3] for x in tensors], [1, 2], mask[:, :3])
    layer(*tensors, cache=open_step(cache, tensors[1]))  # which is never committed
    rest = feed(layer, cache, [x[:, 3:] for x in tensors], [1, 1, 9, 1, 30, 5], mask[:, 3:])
    assert_matches(torch.cat((first, rest), dim=1), expected(layer, *tensors, key_mask=mask))


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("window", [None, 512])
def test_a_decode_step_copies_no_history(name, window):
    layer = layer_of(window, name, 128)
    cache, step = layer.new_cache(), qkv(1, 128)
    layer(*qkv(700, 128), cache=cache, key_mask=torch.rand(1, 700) < 0.9)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(*step, cache=cache)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < cache.nbytes / 20


@pytest.mark.parametrize(("window", "options"), [(8, {}), (None, {}), (8, {"keep_first": 2, "softcap": 2.0})])
def test_compiled_decode_never_recompiles(backend, graphs, window, options):
    layer, tensors = layer_of(window, backend, **options), qkv(41, dtype=torch.float16, batch=2)
    cache, step = (
        layer.new_cache(rollback=1, max_length=64),
        torch.compile(layer, backend=graphs, fullgraph=True),
    )
    tokens = [[x[:, i, None].clone() for x in tensors] for i in range(41)]
    outputs = [layer(*tokens[0], cache=cache)]
    outputs += [step(*token, cache=cache) for token in tokens[1:33]]
    cache.rewind(1)
    outputs[-1] = layer(*tokens[32], cache=cache)
    outputs += [step(*token, cache=cache) for token in tokens[33:]]
    assert len(graphs.seen) == 1
    assert cache.length == 41
    assert_matches(
        torch.cat(outputs, dim=1), expected(layer, *tensors), slack=operator_slack(backend, tensors[2])
    )


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("max_length", [None, 99])
def test_compiled_chunks_from_an_empty_cache(graphs, name, max_length):
    layer, tensors, mask = layer_of(8, name, keep_first=2), qkv(60), torch.rand(1, 60) < 0.7
    output = feed(
        torch.compile(layer, backend=graphs), layer.new_cache(max_length=max_length), tensors, [20] * 3, mask
    )
    assert_matches(output, expected(layer, *tensors, key_mask=mask))


def test_overflow_under_inductor_changes_nothing(device):
    if device != "cpu":
        pytest.skip("a failed assertion ends the process on a device")
    layer, tensors = layer_of(None), qkv(5)
    cache, step = layer.new_cache(max_length=4), torch.compile(layer, fullgraph=True)
    tokens = [[x[:, i, None].clone() for x in tensors] for i in range(5)]
    for i, token in enumerate(tokens[:4]):
        (step if i else layer)(*token, cache=cache)
    with pytest.raises(RuntimeError, match="max_length"):
        step(*tokens[4], cache=cache)
    assert cache.length == 4
    cache.rewind(1)
    assert_matches(step(*tokens[3], cache=cache), expected(layer, *tensors)[:, 3:4])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda layer, cache: layer(*qkv(1, batch=2), cache=cache), r"batch size 1.* \[2, 1, 2, 16\]"),
        (
            lambda layer, cache: layer(*qkv(1, dtype=torch.float16), cache=cache),
            "float32.* got key torch.float16",
        ),
        (lambda layer, cache: layer(*qkv(1)[:2], heads(1, 1, 2, 5), cache=cache), "values of 5"),
        (
            lambda layer, cache: SlidingWindowAttention(4, 16, 4)(*[heads(1, 1, 4, 16)] * 3, cache=cache),
            "2 KV heads",
        ),
        (lambda layer, cache: layer_of(5)(*qkv(1), cache=cache), "made for window=4"),
        (lambda layer, cache: layer_of(4, causal=False)(*qkv(1), cache=cache), "causal=True"),
        (lambda layer, cache: layer(qkv(1)[0], *qkv(2)[1:], cache=cache), "one key per query"),
        (lambda layer, cache: layer(*(x.requires_grad_() for x in qkv(1)), cache=cache), "gradients"),
        (
            lambda layer, cache: layer(*(x[0] for x in qkv(1)), cache=cache, cu_seqlens=torch.tensor([0, 1])),
            "cu_seqlens",
        ),
        (lambda layer, cache: layer(*qkv(1), cache=cache, key_mask=torch.ones(1, 21)), "key_mask"),
        (lambda layer, cache: cache.rewind(3), "at most 2"),
        (lambda layer, cache: cache.rewind(-1), "got -1"),
        (lambda layer, cache: cache.select([1]), r"0 to 0, got \[1\]"),
        (lambda layer, cache: cache.select([-1]), r"got \[-1\]"),
        (lambda layer, cache: cache.select([0.0]), "integers"),
        (lambda layer, cache: cache.select([]), "at least one"),
    ],
)
def test_a_refused_call_leaves_the_cache_as_it_was(mistake, message):
    layer, tensors = layer_of(4), qkv(21)
    cache = layer.new_cache(rollback=2)
    layer(*(x[:, :20] for x in tensors), cache=cache)
    with pytest.raises(ValueError, match=message):
        mistake(layer, cache)
    assert_matches(layer(*(x[:, 20:] for x in tensors), cache=cache), expected(layer, *tensors)[:, 20:])


def test_explain_leaves_the_cache_alone():
    layer = layer_of(4)
    cache = layer.new_cache()
    assert layer.explain(*qkv(3), cache=cache) == "uses native attention"
    assert (cache.length, cache.nbytes) == (0, 0)


def test_a_cache_outlives_inference_mode():
    layer, tensors = layer_of(4, "reference", keep_first=1), qkv(9)
    cache = layer.new_cache()
    with torch.inference_mode():
        layer(*(x[:, :8] for x in tensors), cache=cache, key_mask=torch.ones(1, 8))
        cache.select([0])
    assert_matches(layer(*(x[:, 8:] for x in tensors), cache=cache), expected(layer, *tensors)[:, 8:])


def test_a_cache_made_by_a_graph_in_inference_mode(graphs):
    layer, tensors = layer_of(4), qkv(9)
    cache = layer.new_cache(rollback=2, max_length=16)
    with torch.inference_mode():
        compiled = torch.compile(layer, backend=graphs, fullgraph=True)
        compiled(*(x[:, :8] for x in tensors), cache=cache, key_mask=torch.ones(1, 8, dtype=torch.bool))
    cache.rewind(2)
    cache.select([0])
    assert_matches(layer(*(x[:, 6:] for x in tensors), cache=cache), expected(layer, *tensors)[:, 6:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_dtype_of_its_own(backend, dtype):
    layer, (query, key, value) = layer_of(6, backend, 8, keep_first=2), qkv(45, 8)
    cache, wide = layer.new_cache(dtype=dtype), layer.new_cache()
    output = feed(layer, cache, (query, key, value), [30, 1, 3, 1, 10])
    feed(layer, wide, (query, key, value), [45])
    assert (output.dtype, cache.nbytes) == (torch.float32, wide.nbytes // 2)
    assert_matches(output, expected(layer, query, key.to(dtype), value.to(dtype)))
    with pytest.raises(ValueError, match=r"got torch\.int8"):
        layer.new_cache(dtype=torch.int8)


def test_the_reference_widens_a_16_bit_cache_a_piece_at_a_time():
    layer = layer_of(None, "reference", 128)
    cache, step = layer.new_cache(max_length=4096), qkv(1, 128, torch.bfloat16)
    layer_of(None, "cpu", 128)(*qkv(4000, 128, torch.bfloat16), cache=cache)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(*step, cache=cache)
    assert 0 < sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < cache.nbytes / 3


@pytest.mark.parametrize("max_length", [None, 32])
def test_compiled_decode_after_a_masked_prefill(graphs, max_length):
    layer, tensors, mask = (
        layer_of(4, keep_first=1),
        qkv(9, batch=2),
        torch.arange(9) > torch.tensor([[1], [-1]]),
    )
    cache, step = layer.new_cache(max_length=max_length), torch.compile(layer, backend=graphs, fullgraph=True)
    layer(*(x[:, :6] for x in tensors), cache=cache, key_mask=mask[:, :6])
    output = feed(step, cache, [x[:, 6:] for x in tensors], [1] * 3)
    assert_matches(output, expected(layer, *tensors, key_mask=mask)[:, 6:])
