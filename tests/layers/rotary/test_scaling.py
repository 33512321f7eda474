"""Each scaling rule against transformers, and against figures worked out from its formula."""

import copy
import math

import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding
from layers.blocks.latent import softmax_scale
from tests.support import oracles
from tests.support.oracles import assert_matches, frequencies, phase_slack
from tests.support.published import PLAIN_ROTARY
from tests.support.rotary import LONGROPE, ORIGINAL, assert_same_rows, transformers_rotary

RULES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.5},
    {"rope_type": "yarn", "factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": None, **ORIGINAL},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "mscale": 1.0,
        "mscale_all_dim": 0.6,
        "beta_fast": 2,
        "beta_slow": 0.1,
    },
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "attention_factor": 1.3,
        "truncate": False,
        "partial_rotary_factor": 0.5,
    },
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, **ORIGINAL},
    {"rope_type": "dynamic", "factor": 2.5, "partial_rotary_factor": 0.34 + 1 / 32},  # 11 channels
    LONGROPE,
    {**LONGROPE, "factor": 9.0},
    {**LONGROPE, "attention_factor": 1.5},
    {"rope_type": "proportional", "partial_rotary_factor": 0.25, "factor": 2.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
]


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["rope_type"])
def test_rule_equals_a_fresh_transformers_module(kind, rule):
    config = LlamaConfig(
        head_dim=32, max_position_embeddings=64, rope_parameters={"rope_theta": 900.0, **rule}
    )
    module = kind.from_config(config)
    for length in (8, 16, 17, 64, 65, 3000, 8):
        assert_same_rows(module, LlamaRotaryEmbedding(config), torch.arange(length)[None])


@pytest.mark.parametrize("name", PLAIN_ROTARY)
def test_published_config(name):
    config = AutoConfig.for_model(**copy.deepcopy(PLAIN_ROTARY[name]))
    for layer_type in set(config.layer_types) if config.model_type == "gemma3_text" else [None]:
        module = AscendRotaryEmbedding.from_config(config, layer_type=layer_type)
        assert module.is_neox_style == (not config.model_type.startswith("deepseek"))
        for positions in ([[0, 1, 700]], [[5, 4096, 131_071]]):
            assert_same_rows(
                module, transformers_rotary(config), torch.tensor(positions), *filter(None, [layer_type])
            )


def test_two_bases_need_a_layer_type():
    config = AutoConfig.for_model("gemma3_text", rope_theta=1e6, rope_local_base_freq=1e4)
    bases = [
        AscendRotaryEmbedding.from_config(config, layer_type=f"{kind}_attention").base
        for kind in ("sliding", "full")
    ]
    assert bases == [1e4, 1e6]
    with pytest.raises(ValueError, match=r"sliding_attention.* got None"):
        AscendRotaryEmbedding.from_config(config)


def assert_rotates_by(module, length, spectrum, amplitude=1.0):
    """On some positions from the first to the last, since Triton's interpreter is slow for each."""
    positions = torch.linspace(0, length - 1, min(length, 9)).long()
    x = torch.randn(len(positions), 2, module.head_size)
    expected = oracles.rotate(x, positions, spectrum, amplitude=amplitude)
    assert_matches(module(positions, x, x)[0], expected, slack=phase_slack(x, positions))


def test_dynamic_ntk_keeps_no_state(backend):
    module = AscendRotaryEmbedding(
        32, None, 16, scaling={"rope_type": "dynamic", "factor": 2.0}, backend=backend
    )
    for length in (8, 64, 8, 32):
        assert_rotates_by(
            module, length, frequencies(32, 10_000 * (2 * max(length, 16) / 16 - 1) ** (32 / 30))
        )


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
def test_longrope_switches_at_the_original_length(backend, kind):
    module = kind(32, None, 64, scaling=LONGROPE, backend=backend)
    for length, factors in ((16, "short_factor"), (17, "long_factor"), (16, "short_factor")):
        spectrum = frequencies(32) / torch.tensor(LONGROPE[factors], device="cpu")
        assert_rotates_by(module, length, spectrum, math.sqrt(1 + math.log(4) / math.log(16)))


@pytest.mark.parametrize(
    ("mscale", "all_dim", "amplitude", "scale"),
    [(0.707, 0.707, 1.0, 0.114721), (1.0, 1.0, 1.0, 0.135234), (1.0, 0.707, 1.085726, 0.114721)],
)
def test_deepseek_magnitudes(mscale, all_dim, amplitude, scale):
    rule = {
        "type": "yarn",
        "factor": 40,
        "mscale": mscale,
        "mscale_all_dim": all_dim,
        "original_max_position_embeddings": 4096,
    }
    config = AutoConfig.for_model("deepseek_v3", rope_scaling=rule, max_position_embeddings=163_840)
    module = AscendRotaryEmbedding.from_config(config)
    assert module.cos[0].tolist() == pytest.approx([amplitude] * 64, abs=1e-6)
    assert softmax_scale(config) == pytest.approx(scale, abs=1e-6)
    assert_same_rows(module, transformers_rotary(config), torch.tensor([[1, 5000]]))


def test_yarn_ramp_without_truncation(backend):
    rule = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
    module = AscendRotaryEmbedding(64, base=150_000, scaling=rule, backend=backend)
    ramp = ((torch.arange(32, device="cpu") - 8.093) / (17.398 - 8.093)).clamp(0, 1)
    share = oracles.exact(module.inv_freq) / frequencies(64, 150_000)
    assert_matches(share, 1 - ramp * 31 / 32, slack=1e-4)  # the ends are given to three decimals
    assert_rotates_by(module, 20, module.inv_freq, 1 + 0.1 * math.log(32))


def test_spellings_of_one_block():
    rule = {"factor": 4.0, "original_max_position_embeddings": 512}
    spellings = [
        {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", **rule}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "yarn", **rule}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **rule}},
    ]
    direct = AscendRotaryEmbedding(128, base=500, scaling={"type": "yarn", **rule})
    for spelling in spellings:
        assert torch.equal(
            AscendRotaryEmbedding.from_config(LlamaConfig(**copy.deepcopy(spelling))).cos, direct.cos
        )


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
@pytest.mark.parametrize("fixed", [16, 100])
@pytest.mark.parametrize(
    "rule", [{"rope_type": "dynamic", "factor": 2.0}, LONGROPE], ids=["dynamic", "longrope"]
)
def test_fixed_length_frees_a_request_from_its_neighbours(backend, kind, fixed, rule):
    module = kind(32, None, 16, scaling=rule, backend=backend, fixed_length=fixed)
    if rule is LONGROPE:
        spectrum = frequencies(32) / torch.tensor(
            rule["long_factor" if fixed > 16 else "short_factor"], device="cpu"
        )
    else:
        spectrum = frequencies(32, 10_000 * (2 * fixed / 16 - 1) ** (32 / 30))
    for length in (1, 8, 120):
        assert_rotates_by(module, length, spectrum)
    assert_matches(module.cos_sin_cache[1, 16:], spectrum.sin())


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
def test_longrope_with_an_amplitude_for_each_length(backend, kind):
    rule = {**LONGROPE, "short_mscale": 0.9, "long_mscale": 1.25}
    module = kind(32, None, 64, scaling=rule, backend=backend)
    for length, name in ((16, "short"), (17, "long")):
        spectrum = frequencies(32) / torch.tensor(rule[f"{name}_factor"], device="cpu")
        assert_rotates_by(module, length, spectrum, rule[f"{name}_mscale"])
    assert module.cos_sin_cache[0, 0] == 1.25


RANKS = torch.arange(1, 17, dtype=torch.float64) / 16


@pytest.mark.parametrize(
    ("rule", "spectrum"),
    [
        ({"rope_type": "dynamic", "alpha": 1000.0}, frequencies(32, 1e4 * 1000 ** (32 / 30))),
        ({"rope_type": "ntk", "factor": 8}, frequencies(32) / 8**RANKS),
        ({"rope_type": "ntk", "factor": 8, "mixed_b": 0.625}, frequencies(32) / 8 ** (RANKS**0.625)),
        ({"rope_dim": 8, "partial_rotary_factor": 1.0}, frequencies(8)),
        ({"llama_4_scaling_beta": 0.1}, frequencies(32)),
    ],
)
def test_other_published_blocks_at_any_length(rule, spectrum):
    assert_rotates_by(AscendRotaryEmbedding(32, None, 16, scaling=rule), 40, spectrum)


@pytest.mark.parametrize(
    ("keys", "above", "below"), [({}, 1, 0), ({"mscale": 0.7}, 0.7, 0), ({"mscale_all_dim": 0.5}, 1, 0.5)]
)
def test_deepseek_yarn_takes_either_mscale_alone(keys, above, below):
    rule = {"factor": 40, "original_max_position_embeddings": 4096}
    module = AscendRotaryEmbedding(32, scaling={"rope_type": "deepseek_yarn", **rule, **keys})
    spectrum = AscendRotaryEmbedding(32, scaling={"rope_type": "yarn", **rule}).inv_freq
    assert_rotates_by(
        module, 9, spectrum, (1 + 0.1 * above * math.log(40)) / (1 + 0.1 * below * math.log(40))
    )
