"""The families with recurrent or compressed state, and the multimodal ones, against transformers."""

import copy
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import models
from layers.backends import cpu
from models.cli.explain import explain
from tests.support.checkpoints import (
    STATEFUL,
    VISION,
    VOCAB,
    assert_same_gradients,
    assert_same_logits,
    padded_batch,
    small_model,
)
from tests.support.decoding import decode, in_chunks
from tests.support.interrupts import Interrupter

stateful = pytest.mark.parametrize("family", STATEFUL)
# Between them, these have every kind of state.
each_mechanism = pytest.mark.parametrize("family", ["qwen3_next", "qwen4_moe", "deepseek_v32", "deepseek_v4"])
SPARSE = ["qwen4", "deepseek_v32", "deepseek_v4"]
unchanged = functools.cache(models.load)


def text(*lengths):
    """With the end token of the n-grams here and there."""
    ids, mask, _ = padded_batch(*lengths)
    ids[:, 14::13] = 2
    return ids, mask


@pytest.mark.parametrize("family", [*STATEFUL, *VISION])
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_logits_cached_uncached_and_padded(saved, family, name):
    peer, folder = saved(family)
    model, (ids, mask) = (
        models.load(folder, backend=name, rotary="torchair" if name == "cpu" else "ascend"),
        text(90, 71),
    )
    alone = [
        peer(row[real.bool()][None], use_cache=False).logits[0] for row, real in zip(ids, mask, strict=True)
    ]
    sizes, real = [9, 1, 1, 3, 74, 1, 1], mask.bool()
    assert_same_logits(model(ids[:1])[0], alone[0])
    assert_same_logits(in_chunks(model, ids[:1], sizes)[0], alone[0])
    assert_same_logits(model(ids, attention_mask=mask)[real], torch.cat(alone))
    assert_same_logits(in_chunks(model, ids, sizes, mask)[real], torch.cat(alone))
    last = model(ids, attention_mask=mask, logits_to_keep=2)
    assert_same_logits(last, torch.stack([row[-2:] for row in alone]))


@stateful
def test_gradients(saved, family):
    peer, folder = saved(family)
    peer, model = copy.deepcopy(peer).requires_grad_(), models.load(folder).requires_grad_()
    ids = text(140 if family in ("qwen3_5", "deepseek_v4") else 30)[0]  # several chunks, or blocks of queries
    for logits in (model(ids), peer(ids, use_cache=False).logits):
        logits.square().mean().backward()
    assert_same_gradients(model, peer)
    with pytest.raises(ValueError, match="for inference"):
        model(ids, cache=model.new_cache())


STEP = st.tuples(st.just("step"), st.sampled_from([1, 1, 2, 5, 30]), st.sampled_from([1.0, 1.0, 0.6, 0.0]))
REWIND = st.tuples(st.just("rewind"), st.integers(1, 6), st.none())
SELECT = st.tuples(st.just("select"), st.lists(st.integers(0, 5), min_size=1, max_size=3), st.booleans())


@pytest.mark.parametrize("family", ["qwen4_moe", "deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("name", ["cpu", "reference"])
@settings(max_examples=8)
@given(
    actions=st.lists(st.one_of(STEP, STEP, REWIND, SELECT), min_size=6, max_size=9), seed=st.integers(0, 99)
)
def test_any_use_of_a_cache_equals_each_row_alone(saved, family, name, actions, seed):
    torch.manual_seed(seed)
    model, oracle = unchanged(saved(family)[1], backend=name), unchanged(saved(family)[1])
    cache, peak = model.new_cache(rollback=5), 0
    ids, mask = torch.zeros(2, 0, dtype=torch.long), torch.zeros(2, 0, dtype=torch.bool)
    for action, amount, option in [("step", 19, 0.9), *actions, ("step", 2, 1.0)]:
        if action == "step":
            new, real = torch.randint(2, VOCAB, (len(ids), amount)), torch.rand(len(ids), amount) < option
            logits = model(new, attention_mask=real, cache=cache)
            ids, mask = torch.cat((ids, new), dim=1), torch.cat((mask, real), dim=1)
            assert_same_logits(logits[real], oracle(ids, attention_mask=mask)[:, -amount:][real])
        elif action == "select":
            rows = [row % len(ids) for row in amount]
            cache = cache.clone() if option else cache
            cache.select(rows)
            ids, mask = ids[rows], mask[rows]
        elif family != "deepseek_v32" and cache.length - amount < peak - 5:
            with pytest.raises(ValueError, match="cannot rewind"):
                cache.rewind(amount)
        elif amount < cache.length:
            cache.rewind(amount)
            ids, mask = ids[:, :-amount], mask[:, :-amount]
        peak = max(peak, cache.length)
        assert cache.length == ids.shape[1]


@stateful
def test_replay_through_growth_and_rewinds(saved, family):
    model, ids = unchanged(saved(family)[1]), text(290, 290)[0]
    expected, cache = model(ids), model.new_cache(rollback=9)
    model(ids[:, :240], cache=cache)
    assert_same_logits(decode(model, ids[:, 240:280], cache), expected[:, 240:280])
    decode(model, ids[:, :4], cache)
    cache.rewind(9)
    assert_same_logits(decode(model, ids[:, 275:], cache), expected[:, 275:])
    assert cache.replayer.replays >= 59 - 6


@each_mechanism
def test_prompts_that_take_each_others_rows_equal_transformers(saved, family):
    peer, folder = saved(family)
    prompts = [torch.randint(2, VOCAB, (length,)).tolist() for length in (25, 1, 40, 6, 17)]
    answers = models.generate(unchanged(folder), prompts, max_new_tokens=6, batch_size=3, stop_token_ids=())
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = peer(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits
        assert logits[0, -6:].argmax(dim=-1).tolist() == answer


@pytest.mark.parametrize("family", ["qwen4_moe", "deepseek_v4"])
@pytest.mark.parametrize(("warm_up", "tokens"), [(0, 30), (4, 1)])
def test_an_interrupt_anywhere_in_a_step(saved, family, warm_up, tokens):
    """A chunk that is longer than the rings, and a step that is replayed."""
    model, ids = unchanged(saved(family)[1]), text(56)[0]
    expected, prepared, start = model(ids), model.new_cache(rollback=2), 18 + warm_up
    model(ids[:, :18], cache=prepared)

    def interrupted_at(count):
        cache, interrupter = prepared.clone(), Interrupter(count)
        for i in range(18, start):
            model(ids[:, i, None], cache=cache)
        interrupter.run(lambda: model(ids[:, start : start + tokens], cache=cache))
        assert cache.length in (start, start + tokens)
        cache.rewind(count % 3)
        assert_same_logits(model(ids[:, (held := cache.length) :], cache=cache), expected[:, held:])
        return count - interrupter.countdown

    events = interrupted_at(10**9)
    for count in {*range(1, events, events // 10), *range(events - 200, events, 25)}:
        interrupted_at(count)


@pytest.mark.parametrize("family", ["qwen4_moe", "deepseek_v4"])
def test_decode_is_one_graph(saved, family, graphs, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile_(f, **{**options, "backend": graphs}))
    model, prompts = models.load(saved(family)[1]), [list(range(2, 30)), [7, 8]]
    options = {"max_new_tokens": 9, "stop_token_ids": ()}
    assert models.generate(model, prompts, compile=True, **options) == models.generate(
        model, prompts, **options
    )
    assert len(graphs.seen) == 1


@each_mechanism
def test_16_bits(saved, family):
    """A rounded score may change a choice, so this looks at the typical token."""
    folder, ids = saved(family)[1], text(40)[0]
    expected = unchanged(folder)(ids)
    for options in ({"dtype": torch.bfloat16}, {"cache_dtype": torch.bfloat16}):
        logits = in_chunks(models.load(folder, **options), ids, [34] + [1] * 6)
        errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert logits.dtype == options.get("dtype", torch.float32)
        assert 0 < errors.median() < 8 * torch.finfo(torch.bfloat16).eps


@each_mechanism
def test_on_the_stand_in_for_an_npu(saved, install_npu, family):
    install_npu("A2")
    folder, (ids, mask) = saved(family)[1], text(40, 31)
    logits = in_chunks(models.load(folder, backend="npu"), ids, [20, 18, 1, 1], mask)
    assert_same_logits(logits[mask.bool()], unchanged(folder)(ids, attention_mask=mask)[mask.bool()])


class LargestTensor(TorchDispatchMode):
    admits_raw_kernels, complete, values = True, False, 0

    def add_launch(self, launch):
        pass

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_no_tensor_grows_faster_than_the_text(saved, family, name):
    model, largest = unchanged(saved(family)[1], backend=name), []
    for length in (256, 768):
        with LargestTensor() as watch:
            model(text(length)[0], logits_to_keep=1)
        largest.append(watch.values)
    assert largest[1] <= 3.05 * largest[0]


@pytest.mark.parametrize("family", ["qwen4_moe", "deepseek_v32", "deepseek_v4"])
def test_a_hook_on_any_linear_layer_or_norm_takes_effect(saved, family):
    peer, folder = saved(family)
    model, ids, theirs = models.load(folder), text(24)[0], dict(peer.named_modules())
    for name, module in model.named_modules():
        if (
            name in theirs
            and hasattr(module, "weight")
            and not name.endswith((".gate", "conv1d", "attn.norm"))
        ):
            for hooked in (module, theirs[name]):
                hooked._handle = hooked.register_forward_hook(lambda module, inputs, output: output * 1.1)
    try:
        assert_same_logits(in_chunks(model, ids, [19] + [1] * 5), peer(ids, use_cache=False).logits)
    finally:
        for module in theirs.values():
            if "_handle" in vars(module):
                vars(module).pop("_handle").remove()


def test_a_window_bounds_the_attention_of_a_hybrid(tmp_path):
    small_model("qwen3_5_moe").save_pretrained(tmp_path)
    whole, model, ids = models.load(tmp_path), models.load(tmp_path, window=6, keep_first=2), text(60)[0]
    cache, expected = model.new_cache(), model(ids)
    assert_same_logits(expected[:, :8], whole(ids[:, :8]))
    assert (expected[:, 8] - whole(ids[:, :9])[:, 8]).abs().max() > 1e-3
    assert_same_logits(in_chunks(model, ids, [3, 30, 1, 1, 25], cache=cache), expected)
    assert cache.manager.nbytes_for(10**6) == cache.nbytes


@pytest.mark.parametrize("family", SPARSE)
@pytest.mark.parametrize("option", ["window", "keep_first"])
def test_a_window_is_refused_where_keys_are_chosen(saved, family, option):
    with pytest.raises(ValueError, match=f"{option}=4 has no meaning for this model: .*(indexer|of its own)"):
        models.load(saved(family)[1], **{option: 4})


def test_a_rule_that_follows_the_length_is_refused_where_keys_are_pooled(saved):
    with pytest.raises(ValueError, match="'dynamic' follows the length"):
        models.load(saved("qwen4")[1], rope_scaling={"rope_type": "dynamic", "factor": 2.0})


def test_another_familys_cache_is_refused(saved):
    hybrid, plain = (unchanged(saved(family)[1]) for family in ("qwen3_5", "llama"))
    for model, other in ((hybrid, plain), (plain, hybrid)):
        with pytest.raises(ValueError, match="other layers"):
            model(text(3)[0], cache=other.new_cache())


@each_mechanism
def test_explain_names_every_operation(saved, family):
    report = explain(unchanged(saved(family)[1]), 1000)
    calls = {"qwen3_next": "DeltaRuleCall", "qwen4_moe": "ConvolutionCall", "deepseek_v32": "IndexerCall"}
    kind = calls.get(family, "SparseAttentionCall")
    (operator,) = next(operators for call, operators in cpu.OPERATORS.items() if call.__name__ == kind)
    assert report.count(f"uses {operator.name}") >= 2 and "uses reference" not in report
