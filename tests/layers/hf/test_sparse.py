"""Patched sparse models run our indexer and attention, and give the results of transformers' own."""

import contextlib
import copy
import functools
import gc
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, DataCollatorWithFlattening, DynamicCache

from layers import backends
from layers.backends.ops import IndexerCall, SparseAttentionCall
from layers.hf import masked_blocks, patch, unpatch
from tests.layers.hf.census import attention_calls, scores, tiny_config, tiny_model
from tests.layers.hf.test_ownership import wrap_in_a_closure
from tests.support.checkpoints import COMMON, STATEFUL, VOCAB, assert_same_logits, padded_batch, small_model

pytestmark = pytest.mark.filterwarnings("error:a patched model is using")

FAMILIES = ["deepseek_v32", "deepseek_v4", "qwen4"]
FOLLOWERS = ["axk2", "glm_moe_dsa", "hy_v4", "qwen4_exp_text"]
STATIC = {"cache_implementation": "static"}


@functools.cache
def _model(family):
    if family in STATEFUL:
        return small_model(family)
    if "deepseek_v4" not in CONFIG_MAPPING:
        pytest.skip("this transformers has an earlier form of sparse attention")
    if family == "qwen4_exp_text":
        settings = {**COMMON, **STATEFUL["qwen4_moe"][1], "indexer_kv_heads": 1}
        return tiny_model(CONFIG_MAPPING[family](**copy.deepcopy(settings)))
    return tiny_model(tiny_config(CONFIG_MAPPING[family], index_topk=7, index_n_heads=24))


def twins(family):
    return copy.deepcopy(_model(family)), patch(copy.deepcopy(_model(family)))


def sparse_layer(model):
    return next(x for x in model.modules() if getattr(x, "indexer", None) and hasattr(x, "layer_idx"))


def keep_forward(module):
    """This wraps as accelerate does, without moving any weight."""
    module._old_forward = module.forward
    module.forward = lambda *args, **kwargs: module._old_forward(*args, **kwargs)


@contextlib.contextmanager
def runs_ours():
    with mock.patch.object(backends, "run", wraps=backends.run) as run:
        yield
    assert {IndexerCall, SparseAttentionCall} <= {type(call.args[0]) for call in run.call_args_list}


@pytest.mark.parametrize(
    ("family", "lengths"),
    # The short rows are within the indexer's budget.
    [*((x, (29, 17, 2)) for x in (*FAMILIES, "qwen4_moe", *FOLLOWERS)), *((x, (6, 4)) for x in FAMILIES)],
    ids=str,
)
def test_prefill_and_decode_of_a_padded_batch(family, lengths):
    (original, patched), (ids, mask, _) = twins(family), padded_batch(*lengths)
    with runs_ours():
        actual = scores(patched, ids, mask)[0]
    assert_same_logits(actual, scores(original, ids, mask)[0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("options", "lengths"), [(STATIC, (19, 8)), (STATIC, (5, 3)), ({"num_beams": 2}, (19, 8))], ids=str
)
def test_generate(family, options, lengths):
    (original, patched), (ids, mask, _) = twins(family), padded_batch(*lengths)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, **options}
    with runs_ours():
        actual = patched.generate(ids, attention_mask=mask, **options).logits
    assert_same_logits(actual, original.generate(ids, attention_mask=mask, **options).logits)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_patched_and_unpatched_take_turns_on_one_cache(family):
    (original, patched), ids = twins(family), torch.randint(2, VOCAB, (2, 33))
    mask = torch.ones_like(ids)
    mask[1, 3:7] = mask[1, 21] = 0
    results = []
    for models in ([original] * 6, [patched, patched, original, patched, patched, patched]):
        cache, start, logits = DynamicCache(config=original.config), 0, []
        for model, end in zip(models, (4, 9, 13, 14, 32, 33), strict=True):
            logits.append(model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache).logits)
            start = end
        results.append(torch.cat(logits, dim=1)[mask.bool()])
    assert_same_logits(*results)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("masked", [False, True])
def test_training(family, masked, monkeypatch):
    monkeypatch.setattr(masked_blocks, "_KEYS_PER_CHOICE", 16 * masked)
    monkeypatch.setattr(masked_blocks, "_QUERIES", 2 if family == "deepseek_v4" else 9)
    (ids, mask, _), results = padded_batch(23, 14), []
    labels = ids.where(mask.cumsum(dim=1) > 1, -100)
    watched = mock.patch.object(masked_blocks, "attend", wraps=masked_blocks.attend)
    contexts = contextlib.nullcontext(), watched if masked else runs_ours()
    for model, context in zip(twins(family), contexts, strict=True):
        model.activation_checkpointing_enable()
        with context as attend:
            model.train()(ids, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
        results.append({name: x.grad for name, x in model.named_parameters()})
    assert not masked or attend.called
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("training", [False, True])
def test_no_tensor_has_two_long_sides(family, training):
    tokens, seen = 175, []

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and 0 not in result.stride():
                seen.append(result.shape)
            return result

    (_, patched), (ids, mask, _) = twins(family), padded_batch(tokens, 90)
    with Shapes(), torch.set_grad_enabled(training):
        patched(ids, attention_mask=mask)
    # A side of all tokens is never beside one of all keys, even the most compressed.
    keys = {tokens, tokens + 1, *(tokens // rate + more for rate in (3, 7) for more in (0, 1))}
    assert not [shape for shape in seen if tokens in shape and sum(side in keys for side in shape) > 1]


def packed(*lengths, **options):
    documents = [{"input_ids": torch.randint(3, VOCAB, (length,)).tolist()} for length in lengths]
    batch = DataCollatorWithFlattening(**options)(documents)
    del batch["labels"]
    return batch


PACKINGS = {
    "positions": {},
    "lengths": {"return_flash_attn_kwargs": True},
    "seq_idx": {"return_seq_idx": True},
}


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4"])
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("lengths", [(20, 1, 2, 18), (5, 7)], ids=str)
@torch.no_grad()
def test_packed_documents_stay_apart(family, packing, lengths):
    only_attention = {"layer_types": ["full_attention"] * 3} if family == "qwen4" else {}
    model, batch = small_model(family, **only_attention), packed(*lengths, **PACKINGS[packing])
    expected = torch.cat([model(ids).logits for ids in batch["input_ids"].split(lengths, dim=1)], dim=1)
    patch(model)
    for options in ({"use_cache": False}, {"attention_mask": torch.ones_like(batch["input_ids"])}):
        assert_same_logits(model(**batch, **options).logits, expected)


@pytest.mark.parametrize("packing", PACKINGS)
@torch.no_grad()
def test_deepseek_v4_refuses_packed_documents_but_takes_one(packing):
    original, patched = twins("deepseek_v4")
    with pytest.raises(ValueError, match="expected one in each row, got 2 documents"):
        patched(**packed(9, 8, **PACKINGS[packing]))
    batch = packed(17, **PACKINGS[packing])
    assert_same_logits(patched(**batch).logits, original(batch["input_ids"]).logits)


@torch.no_grad()
def test_packed_documents_that_the_indexer_cannot_follow_are_refused():
    patched, batch = twins("deepseek_v32")[1], packed(4, 5, return_flash_attn_kwargs=True)
    ids, positions = batch["input_ids"], batch["position_ids"]
    with pytest.raises(ValueError, match="one row, got 4 documents in 2 rows"):
        patched(ids.repeat(2, 1), position_ids=positions)
    with pytest.raises(ValueError, match="without padding"):
        patched(ids, position_ids=positions, attention_mask=(torch.arange(9) < 8)[None])
    with pytest.raises(ValueError, match="cannot continue a cache"):
        patched(**batch, cache=patched(ids).cache)


@torch.no_grad()
def test_a_graph_runs_transformers_attention_and_never_mixes_documents(graphs):
    model, batch = small_model("deepseek_v32", num_hidden_layers=1), packed(14, 5, **PACKINGS["lengths"])
    expected = model(**batch).logits
    compiled = torch.compile(patch(model), backend=graphs, fullgraph=True)
    with pytest.warns(UserWarning, match="ready 4-D mask"):
        assert_same_logits(compiled(**batch, use_cache=False).logits, expected)
    with pytest.raises(RuntimeError, match="packed documents only as one row"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_attention_weights_come_from_transformers(family):
    (original, patched), ids = twins(family), padded_batch(15)[0]
    with pytest.warns(UserWarning, match="transformers' own attention"):
        actual = patched(ids, output_attentions=True).attentions
    assert_same_logits(actual, original(ids, output_attentions=True).attentions)


HOOKS = {
    "kv_b_proj": ("deepseek_v32", lambda output: 2 * output),
    "indexer": ("qwen4", lambda chosen: chosen.where(chosen % 3 != 1, -1)),
    "compressor": ("deepseek_v4", lambda output: (2 * output[0], output[1])),
    "compressor.indexer": ("deepseek_v4", lambda chosen: chosen.where(chosen != 1, -1)),
    "scorer": ("deepseek_v4", lambda scores: -scores),
}


@pytest.mark.parametrize("part", HOOKS)
@torch.no_grad()
def test_a_hook_takes_effect(part):
    (family, edit), ids, results = HOOKS[part], padded_batch(25)[0], []
    for model in twins(family):
        before = model(ids).logits
        for name, module in model.named_modules():
            if name.endswith(part):
                module.register_forward_hook(lambda module, args, output: edit(output))
        results.append(model(ids).logits)
        assert not torch.allclose(results[-1], before, atol=1e-3)
    assert_same_logits(*results)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("wrap", "first"), [(keep_forward, True), (wrap_in_a_closure, False)])
@torch.no_grad()
def test_under_wrappers_and_after_unpatch(family, wrap, first):
    (original, model), ids = twins(family), padded_batch(21)[0]
    expected = original(ids).logits
    if first:
        unpatch(model)
    for name, module in model.named_modules():
        if name.endswith(("self_attn", "compressor", "indexer")):
            wrap(module)
    with runs_ours():
        assert_same_logits(patch(model)(ids).logits, expected)
    assert torch.equal(unpatch(model)(ids).logits, expected)
    for module, own in zip(model.modules(), original.modules(), strict=True):
        assert type(module) is type(own)
        assert not [name for name in vars(module) if "ropewalk" in name]
        assert len(module._forward_pre_hooks) == len(own._forward_pre_hooks)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_patched_model_is_copied_saved_and_freed_as_before(family):
    (original, model), ids = twins(family), padded_batch(21)[0]
    assert repr(model) == repr(original)
    assert list(model.state_dict()) == list(original.state_dict())
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with runs_ours():
            assert_same_logits(copied(ids).logits, original(ids).logits)
    gc.disable()
    try:
        model(ids)
        layer = weakref.ref(sparse_layer(model).indexer)
        del model
        assert layer() is None
    finally:
        gc.enable()


@torch.no_grad()
def test_the_implementation_can_be_asked_for_by_name():
    original, ids = small_model("mistral"), padded_batch(12)[0]
    model = AutoModelForCausalLM.from_config(copy.deepcopy(original.config), attn_implementation="ropewalk")
    model.eval().load_state_dict(original.state_dict())
    with attention_calls() as calls:
        assert_same_logits(model(ids).logits, original(ids).logits)
    assert calls
