"""A patched hybrid runs our delta rule with transformers' results, and no packed document leaks."""

import copy
import pickle

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, Cache, DynamicCache

from layers import backends
from layers.hf import delta, patch, unpatch
from tests.layers.hf.census import CACHE, tiny_config, tiny_model
from tests.layers.hf.test_ownership import twins, wrap_as_accelerate, wrap_in_a_closure
from tests.support.checkpoints import assert_same_logits, padded_batch, small_model

pytestmark = pytest.mark.filterwarnings("ignore:a patched model is using")
adapted = pytest.mark.skipif(
    not hasattr(Cache, "get_conv_state"), reason="this release's layers stay its own"
)
each_family = pytest.mark.parametrize(
    "family", [x for x in ("qwen3_next", "qwen3_5", "qwen4_moe") if x in CONFIG_MAPPING]
)

LENGTHS = [7, 1, 2, 9]
IDS = torch.arange(3, 22)[None]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
ENDS = torch.tensor([0, 7, 8, 10, 19], dtype=torch.int32)
PACKINGS = {
    "positions": {},
    "positions without a cache": {"use_cache": False},
    "positions under a mask": {"attention_mask": torch.ones_like(IDS)},
    "lengths": {"cu_seq_lens_q": ENDS, "cu_seq_lens_k": ENDS},
    "seq_idx": {"seq_idx": (POSITIONS == 0).cumsum(dim=1).int() - 1},
}


def apart(model):
    return torch.cat([model(ids).logits for ids in IDS.split(LENGTHS, dim=1)], dim=1)


def gradients(model, logits):
    found = torch.autograd.grad(logits.sin().mean(), list(model.parameters()), allow_unused=True)
    return [x for x in found if x is not None]


def delta_layers(model):
    return [x for x in model.modules() if type(x).__name__.endswith("GatedDeltaNet")]


@adapted
@each_family
def test_packed_documents_give_what_they_give_apart(family):
    original, model = twins(family)
    expected = apart(original)
    with torch.no_grad():
        for packing in PACKINGS.values():
            assert_same_logits(model(IDS, position_ids=POSITIONS, **packing).logits, expected)
    model.train().gradient_checkpointing_enable()
    with backends.explaining() as lines:
        logits = model(IDS, position_ids=POSITIONS, use_cache=False).logits
    assert lines.count("plain delta rule: uses native delta rule") == len(delta_layers(model))
    assert lines.count("convolution: uses native convolution") == sum(
        hasattr(x, "conv1d") for x in model.modules()
    )
    for found, truth in zip(gradients(model, logits), gradients(original, expected), strict=True):
        assert (found - truth).norm() <= 1e-3 * truth.norm()  # float32 leaves transformers' own 1e-4 off


@adapted
@torch.no_grad()
def test_packed_rows_with_padding_and_in_a_graph(graphs):
    original, model = twins("qwen3_next", mlp_only_layers=[0, 1, 2])
    expected, compiled = apart(original), torch.compile(model, backend=graphs, fullgraph=True)
    assert_same_logits(compiled(IDS, position_ids=POSITIONS, use_cache=False).logits, expected)
    assert_same_logits(compiled(IDS, position_ids=IDS - 3, use_cache=False).logits, original(IDS).logits)
    assert len(graphs.seen) == 1
    order = torch.tensor([[0, *range(19)], [*range(7), 0, *range(7, 19)]])
    real = torch.arange(20) != torch.tensor([[0], [7]])
    logits = model(IDS[0, order], position_ids=POSITIONS[0, order], attention_mask=real).logits
    assert_same_logits(logits[real], expected[0].repeat(2, 1))


@adapted
@each_family
@torch.no_grad()
def test_the_cache_is_transformers_own(family):
    (original, model), (ids, mask, positions) = twins(family), padded_batch(12, 11)
    results = []
    for turns in ([original] * 5, [model] * 5, [model, original] * 2 + [model]):
        cache, logits = DynamicCache(config=model.config), []
        for each, begin, end in zip(turns, (0, 2, 3, 9, 10), (2, 3, 9, 10, 12), strict=True):
            inputs = {"attention_mask": mask[:, :end], "position_ids": positions[:, begin:end], CACHE: cache}
            logits.append(each(ids[:, begin:end], **inputs).logits)
        results.append(torch.cat(logits, dim=1)[mask.bool()])
    assert_same_logits(results[1:], [results[0]] * 2)
    with pytest.raises(ValueError, match="cannot continue a cache"):
        model(ids[:, :2], seq_idx=torch.tensor([[0, 1]] * 2), **{CACHE: cache})


@adapted
@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 3}, {"num_beams": 2}, {"cache_implementation": "static"}]
)
def test_generate(options):
    ids, mask = torch.tensor([[0, 0, 5, 6, 7, 5, 6, 8, 5, 6]]), torch.tensor([[0, 0] + [1] * 8])
    # Drafts change no result, and transformers 5.25's own layer rolls them back wrongly.
    without_drafts = {name: x for name, x in options.items() if "lookup" not in name}
    shared = {
        "attention_mask": mask,
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    results = [
        model.generate(ids, **shared, **own).logits
        for model, own in zip(twins("qwen3_next"), (without_drafts, options), strict=True)
    ]
    assert_same_logits(*results)


@adapted
@torch.no_grad()
def test_the_layers_stay_their_owners():
    original = small_model("qwen3_next")
    model = copy.deepcopy(original)
    held, names = delta_layers(model), [set(vars(x)) for x in model.modules()]
    patch(patch(model))
    assert delta_layers(model) == held and repr(model) == repr(original)
    assert_same_logits(pickle.loads(pickle.dumps(model))(IDS, position_ids=POSITIONS).logits, apart(original))
    for first, second, *_ in (held, delta_layers(original)):
        first.norm.register_forward_hook(lambda module, args, output: -output)
        first.in_proj_ba.register_forward_hook(lambda module, args, output: output * 2)
        second.activation = "relu"
    expected = original(IDS).logits
    assert_same_logits(model(IDS).logits, expected)
    with pytest.raises(ValueError, match="activation 'relu' instead of 'silu' cannot keep"):
        model(IDS, position_ids=POSITIONS)
    unpatch(model)
    assert [set(vars(x)) for x in model.modules()] == names
    assert torch.equal(
        model(IDS, position_ids=POSITIONS).logits, original(IDS, position_ids=POSITIONS).logits
    )


@adapted
@pytest.mark.parametrize(("wrap", "first"), [(wrap_as_accelerate, True), (wrap_in_a_closure, False)])
@torch.no_grad()
def test_a_layer_under_a_wrapper(wrap, first):
    original = small_model("qwen3_next")
    model = copy.deepcopy(original) if first else patch(copy.deepcopy(original))
    for layer in delta_layers(model):
        wrap(layer)
    assert_same_logits(patch(model)(IDS, position_ids=POSITIONS).logits, apart(original))
    assert torch.equal(unpatch(model)(IDS).logits, original(IDS).logits)


@adapted
@torch.no_grad()
def test_gpu_kernels_keep_the_calls_that_they_can_serve(monkeypatch):
    model, installed, served = patch(small_model("qwen3_next")), {"fla"}, []
    monkeypatch.setattr(delta, "_would_run", lambda package, device: package in installed)
    own = type(delta_layers(model)[0]).own_class
    monkeypatch.setattr(
        own, "forward", lambda layer, hidden, *args, **kwargs: served.append(kwargs) or hidden
    )
    model(IDS)
    assert served
    served.clear()
    model(IDS, position_ids=POSITIONS)
    assert not served
    installed.add("causal_conv1d")
    model(IDS, position_ids=POSITIONS)
    assert torch.equal(served[0]["cu_seq_lens_q"], ENDS)
    assert torch.equal(served[0]["seq_idx"], PACKINGS["seq_idx"]["seq_idx"])


@pytest.mark.parametrize("family", ["bamba", "minimax", "recurrent_gemma"])
@torch.no_grad()
def test_a_layer_that_would_leak_raises(family):
    if family == "recurrent_gemma" and transformers.__version__.startswith("5.5."):
        pytest.skip("patch refuses the whole model in this release")
    model = patch(tiny_model(tiny_config(CONFIG_MAPPING[family])))
    for packing in PACKINGS.values():
        with pytest.raises(ValueError, match="across packed documents: expected one in each row, got 4 in 1"):
            model(IDS, position_ids=POSITIONS, **packing)
    ids, mask, positions = padded_batch(4, 2)
    model(ids, attention_mask=mask, position_ids=positions, use_cache=False)
    unpatch(model)(IDS, position_ids=POSITIONS, use_cache=False)
