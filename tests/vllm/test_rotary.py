"""vLLM's rotary classes through ours, against their own PyTorch code and tables."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from vllm.model_executor import custom_op
from vllm.model_executor.layers import rotary_embedding as theirs
from vllm.model_executor.layers.rotary_embedding import get_rope

from layers.vllm.rotary import SETTINGS, ThroughOurs

pytestmark = pytest.mark.usefixtures("vllm_config")

LENGTH = 8192
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
DEEPSEEK = YARN | {"rope_type": "deepseek_yarn"}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 2048,
    "short_factor": torch.linspace(1, 2, 32).tolist(),
    "long_factor": torch.linspace(1, 30, 32).tolist(),
}
RULES = {
    "default": {"rope_theta": 1e6},
    "linear": {"rope_type": "linear", "factor": 2.5},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "dynamic, past the trained length": {"rope_type": "dynamic", "factor": 2.0, "max_trained_positions": 999},
    "dynamic by alpha": {"rope_type": "dynamic", "alpha": 1000.0},
    "yarn": YARN,
    "yarn, untruncated": YARN | {"truncate": False, "beta_fast": 16, "beta_slow": 2},
    "yarn with mscales": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn with an amplitude": YARN | {"attention_factor": 0.9},
    "deepseek": DEEPSEEK,
    "deepseek with mscales": DEEPSEEK | {"mscale": 0.707, "mscale_all_dim": 1.0},
    "llama3": LLAMA3,
    "llama3 without a ramp": LLAMA3 | {"high_freq_factor": 1.0},
    "longrope": LONGROPE,
    "longrope with mscales": LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3},
    "sections": {"mrope_section": [8, 12, 12]},
}


def their_forward(module, *arguments):
    return super(ThroughOurs, module).forward(*arguments)


def compare(module, positions, query, key):
    """Also checks that the call reaches our module."""
    calls = []
    module.ours.register_forward_hook(lambda *_: calls.append(True))
    wanted = their_forward(module, positions, query.clone(), None if key is None else key.clone())
    largest = query.abs().max().item()
    got = module(positions, query, key)
    assert calls
    # vLLM rounds its table and each product to the dtype. A float32 frequency may differ in its last bit,
    # which the position multiplies.
    tolerance = largest * (2 * torch.finfo(query.dtype).eps + 2**-23 * positions.max().item())
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)


def operands(tokens, head_size=64, dtype=torch.float32):
    return torch.randn(tokens, 5, head_size, dtype=dtype), torch.randn(tokens, 2, head_size, dtype=dtype)


@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rotary_dim", [None, 32])
@pytest.mark.parametrize("head_size", [64, 80, 120, 256])
@pytest.mark.parametrize("layout", ["flat", "by head", "padded"])
@pytest.mark.parametrize("neox", [True, False])
def test_the_grid_of_vllms_kernel_test(neox, layout, head_size, rotary_dim, dtype, has_key):
    module = get_rope(head_size, LENGTH, neox, {"rope_dim": rotary_dim}, dtype)
    for batch, tokens, heads in ((5, 11, 17), (1, LENGTH, 2)):
        both = torch.randn(2, batch, tokens, heads, head_size + 64 * (layout == "padded"), dtype=dtype)
        query, key = both.flatten(-2) if layout == "flat" else both[..., :head_size]
        compare(module, torch.randint(LENGTH, (batch, tokens)), query, key if has_key else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("head_size", [64, 96])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule(rule, head_size, dtype):
    for neox in (True,) if "longrope" in rule else (True, False):
        module = get_rope(head_size, LENGTH, neox, RULES[rule] | {"rope_dim": 64}, dtype)
        # Low positions on their own, since a request must not depend on its neighbours.
        for positions in (torch.tensor([5]), torch.arange(40), torch.randint(LENGTH, (100,))):
            query, key = operands(len(positions), head_size, dtype)
            if "deepseek" not in rule:
                query, key = query.flatten(1), key.flatten(1)
            compare(module, positions, query, key)


def test_every_class_is_covered():
    assert {get_rope(64, LENGTH, True, rule).original for rule in RULES.values()} == set(SETTINGS)


@pytest.mark.parametrize("max_model_len", [2048, 2049])
def test_longrope_follows_max_model_len(vllm_config, max_model_len):
    vllm_config.model_config.max_model_len = max_model_len
    module = get_rope(64, LENGTH, True, RULES["longrope with mscales"])
    compare(module, torch.randint(2048, (30,)), torch.randn(30, 128), torch.randn(30, 64))


@pytest.mark.parametrize("tokens", [1, 3, 11, LENGTH])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("neox", "parameters"),
    [
        (True, {"mrope_section": [16, 24, 24]}),  # Qwen2-VL
        (True, {"mrope_section": [16, 24, 24]} | YARN),
        (True, {"mrope_section": [24, 20, 20], "mrope_interleaved": True}),  # Qwen3-VL
        (False, {"mrope_section": [8, 12, 12], "partial_rotary_factor": 0.5}),  # GLM-4.1V
        (True, {"mrope_section": [16, 16, 16, 16]}),
    ],
)
def test_several_axes(neox, parameters, dtype, tokens):
    module = get_rope(128, 2048, neox, parameters, dtype)
    positions = torch.randint(LENGTH, (len(parameters["mrope_section"]), tokens))
    compare(module, positions, *torch.randn(2, tokens, 3, 128, dtype=dtype))
    compare(module, positions, *torch.randn(2, tokens, 3 * 128, dtype=dtype))


def test_an_eager_call_rotates_slices_in_place():
    """As DeepSeek's indexer expects, which drops the results."""
    module, positions, fused = get_rope(64, LENGTH), torch.arange(9), torch.randn(9, 4 * 64)
    query, key, value = fused.clone().split([128, 64, 64], dim=-1)
    wanted = torch.cat([*their_forward(module, positions, query, key), value], dim=-1)
    module(positions, fused[:, :128], fused[:, 128:192])
    torch.testing.assert_close(fused, wanted)


@pytest.mark.parametrize("rule", ["default", "dynamic, past the trained length", "longrope", "sections"])
def test_one_graph_serves_every_step(rule, graphs):
    """vLLM traces a model once and drops the guards."""
    module = get_rope(64, LENGTH, True, RULES[rule])
    compiled = torch.compile(copy.deepcopy(module), backend=graphs, fullgraph=True)
    for tokens, highest in ((16, 10), (3, 1000), (40, LENGTH)):
        positions = torch.randint(highest, (3, tokens) if rule == "sections" else (tokens,))
        query, key = torch.randn(tokens, 128), torch.randn(tokens, 64)
        for tensor, axis in ((positions, positions.dim() - 1), (query, 0), (key, 0)):
            torch._dynamo.mark_dynamic(tensor, axis)
        wanted = module(positions, query.clone(), key.clone())
        torch.testing.assert_close(compiled(positions, query, key), wanted)
    assert len(graphs.seen) == 1


def test_it_stays_a_vllm_module():
    module = get_rope(64, LENGTH, True, YARN)
    assert isinstance(module, theirs.YaRNScalingRotaryEmbedding)
    assert module.cos_sin_cache.shape == (LENGTH, 64) and not module.state_dict()
    assert pickle.loads(pickle.dumps(type(module))) is type(module)
    compare(copy.deepcopy(module), torch.arange(7), *operands(7))


def test_other_classes_are_left_alone():
    module = get_rope(64, LENGTH, True, {"rope_type": "proportional", "partial_rotary_factor": 0.25})
    assert type(module) is theirs.Gemma4RotaryEmbedding


def with_other_angles():
    """Builds a module as a release of vLLM would whose rule differs from ours."""
    with mock.patch.object(theirs.RotaryEmbedding, "_compute_inv_freq", lambda *_: torch.linspace(1, 0, 32)):
        return get_rope(64, 3000)


@pytest.mark.parametrize(
    "build",
    [
        lambda: theirs.LinearScalingRotaryEmbedding(64, 64, 128, 1e4, True, [1.0, 2.0], torch.float32),
        with_other_angles,
    ],
)
def test_what_ours_cannot_give_stays_with_vllm(build):
    module, positions, (query, key) = build(), torch.arange(200, 207), operands(7)
    assert module.ours is None
    torch.testing.assert_close(module(positions, query, key), module.forward_native(positions, query, key))


@pytest.mark.parametrize("rule", ["default", "yarn", "deepseek", "sections"])
def test_beside_a_platforms_registration(rule, monkeypatch):
    """vllm-ascend registers after us, its constructors hand their tables to its other operators, and its
    calls have further arguments."""
    original, tables = get_rope(64, 2048, False, RULES[rule]).original, []

    class Platforms(original):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            tables.append(self.cos_sin_cache)

        def forward(self, positions, query, key, out_dtype=None):
            return tuple(x.to(out_dtype or x.dtype) for x in self.forward_native(positions, query, key))

    monkeypatch.setitem(custom_op.op_registry_oot, original.__name__, None)
    del custom_op.op_registry_oot[original.__name__]  # so that the registration ends with the test
    custom_op.CustomOp.register_oot(Platforms, name=original.__name__)
    module = get_rope(64, LENGTH, False, RULES[rule])
    assert isinstance(module, Platforms) and tables[0] is module.cos_sin_cache
    compare(module, torch.randint(LENGTH, (20,)), *operands(20))
    assert module(torch.arange(2), *operands(2), out_dtype=torch.float16)[0].dtype == torch.float16


@pytest.mark.parametrize("given", [{}, {"truncate": False}])
def test_yarn_keeps_vllms_default_where_a_platform_has_another(given, monkeypatch):
    class Platforms(theirs.YaRNScalingRotaryEmbedding):
        def __init__(self, *args, truncate=False, **kwargs):
            super().__init__(*args, truncate=truncate, **kwargs)

    wanted = get_rope(64, LENGTH, True, YARN | given).cos_sin_cache
    monkeypatch.setitem(custom_op.op_registry_oot, "YaRNScalingRotaryEmbedding", Platforms)
    module = get_rope(64, 2 * LENGTH, True, YARN | given)
    assert isinstance(module, Platforms) and torch.equal(module.cos_sin_cache, wanted)
    compare(module, torch.randint(LENGTH, (20,)), *operands(20))
