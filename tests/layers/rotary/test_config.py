"""`from_config` against each model's own rotary module and its own way of applying it."""

import warnings

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from layers import AscendRotaryEmbedding, TorchairRotaryEmbedding
from layers.rotary import hf_model_types
from tests.support import oracles
from tests.support.oracles import assert_matches, frequencies, phase_slack
from tests.support.rotary import LONGROPE, assert_same_rows, modeling, transformers_rotary

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
HALF = {"partial_rotary_factor": 0.5}
PLAIN = ["llama", "gpt_neox", "phi", "olmo2", "cohere", "cohere2", "cohere2_moe", "ernie4_5", "ernie4_5_moe"]
CASES = [
    *[(name, None) for name in (*PLAIN, "glm", "glm4", "glm4_moe", "helium", "nanochat", "ministral3")],
    *[
        (name, None)
        for name in ("deepseek_v4", "mistral4", "mimo_v2_flash", "neomme", "ernie4_5_vl_moe_text")
    ],
    *[(name, None) for name in ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_5_text")],
    ("qwen2_5_vl_text", {**YARN, "mrope_section": [32, 20, 12]}),
    ("qwen2_vl_text", {"type": "mrope", "mrope_section": [16, 24, 24]}),
    ("qwen3_5_text", {**YARN, "mrope_interleaved": True}),
    ("qwen3_vl_text", {"mrope_section": [2, 30, 5]}),
    ("glm4v_text", {**HALF, "mrope_section": [8, 12, 12]}),
    ("hunyuan_v1_dense", {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0}),
    ("deepseek_v4", YARN),
]


def config_of(model_type, block=None, **options):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if block is not None:
        options["rope_parameters"] = {"rope_theta": 10_000.0, **block}
    return AutoConfig.for_model(model_type, **options)


def turned_by_transformers(config, x, positions, layer_type):
    """`x` is `[B, S, N, D]`. Models whose function takes only the rotated channels get those alone."""
    code, heads = modeling(config), x.transpose(1, 2)
    cos, sin = transformers_rotary(config)(x, positions, *filter(None, [layer_type]))
    size = cos.shape[-1]
    if config.model_type == "deepseek_v4":
        return code.apply_rotary_pos_emb(heads, cos, sin).transpose(1, 2)
    if config.model_type == "mistral4":  # its function also moves the even channels to the front
        tail = code.apply_rotary_pos_emb_interleave(heads[..., -size:], heads[..., -size:], cos, sin)[0]
        tail = torch.stack(tail.chunk(2, dim=-1), dim=-1).flatten(-2)
        return torch.cat((heads[..., :-size], tail), dim=-1).transpose(1, 2)
    if hasattr(code, "apply_multimodal_rotary_pos_emb"):  # older releases merge the axes here
        sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
        return code.apply_multimodal_rotary_pos_emb(heads, heads, cos, sin, sections)[0].transpose(1, 2)
    front = code.apply_rotary_pos_emb(heads[..., :size], heads[..., :size], cos, sin)[0]
    return torch.cat((front, heads[..., size:]), dim=-1).transpose(1, 2)


@pytest.mark.filterwarnings("error:ignoring")
@pytest.mark.parametrize(("model_type", "block"), CASES)
def test_rotates_as_the_model_does(model_type, block):
    config = config_of(
        model_type,
        block,
        **({"head_dim": 32, "max_position_embeddings": 4096} if "hunyuan" in model_type else {}),
    )
    nested = [name for name, value in config.rope_parameters.items() if isinstance(value, dict)]
    has_axes = model_type.endswith("_text") or model_type == "neomme"
    for layer_type in nested or [None]:
        module = AscendRotaryEmbedding.from_config(config, layer_type=layer_type)
        positions = torch.randint(0, 3000, (2 if model_type == "neomme" else 3,) * has_axes + (2, 5))
        x = torch.randn(2, 5, 2, module.head_size)
        assert_matches(module(positions, x)[0], turned_by_transformers(config, x, positions, layer_type))


def test_every_listed_model_type_exists():
    config_of("qwen4_text")  # the lists are those of a recent release
    listed = (
        *hf_model_types.ADJACENT_PAIRS, *hf_model_types.TRAILING_CHANNELS, *hf_model_types.WHOLE_HEAD,
        *hf_model_types.CONSECUTIVE_SECTIONS, *hf_model_types.INTERLEAVED_SECTIONS,
        *(name for name, _ in hf_model_types.OWN_KEYS),
    )  # fmt: skip
    assert [name for name in listed if name not in CONFIG_MAPPING] == []


@pytest.mark.parametrize("kind", [AscendRotaryEmbedding, TorchairRotaryEmbedding])
@pytest.mark.parametrize("model_type", ["deepseek_v4", "nanochat"])
def test_trailing_channels_and_direction_in_every_form_of_call(kind, backend, model_type):
    trailing = model_type == "deepseek_v4"
    options = {"head_dim": 128, **HALF} if trailing else {"hidden_size": 128, "num_attention_heads": 1}
    config = config_of(model_type, max_position_embeddings=64, **options)
    module = kind.from_config(config, layer_type="main" if trailing else None, backend=backend)
    for positions in (torch.tensor([7]), torch.tensor([[0, 9, 70]])):
        x = torch.randn(*positions.shape, 3, 128, requires_grad=True)
        if trailing:
            expected = oracles.rotate(x.roll(64, -1), positions, frequencies(64), neox=False).roll(64, -1)
        else:
            expected = oracles.rotate(x, -positions, frequencies(128))
        slack, copy = phase_slack(x, positions), x.detach().clone()
        flat, key = module(positions, copy.flatten(-2), copy[..., :1, :])
        assert_matches(flat, expected.flatten(-2), slack=slack)
        assert_matches(key, expected[..., :1, :], slack=slack)
        module(positions, copy[..., 1:, :], copy[..., :1, :], inplace=True)
        assert_matches(copy, expected, slack=slack)
        cos, sin = module.cos_sin(positions)
        assert_matches(module.rotate(copy, None, cos, -sin)[0], x)
        gradient = torch.autograd.grad(module(positions, x)[0], x, copy)[0]
        assert_matches(gradient, x)  # the transpose rotates back


def test_trailing_channels_in_a_graph(graphs):
    config = config_of("deepseek_v4", max_position_embeddings=64)
    module = TorchairRotaryEmbedding.from_config(config, layer_type="compress")
    positions, x = torch.tensor([[3, 900]]), torch.randn(1, 2, 2, module.head_size)
    result = torch.compile(module, backend=graphs, fullgraph=True)(positions, x, x)[1]
    assert_matches(result, turned_by_transformers(config, x, positions, "compress"))


@pytest.mark.parametrize(
    ("model_type", "block", "names"),
    [
        ("qwen3", {**YARN, "attn_factor": 0.8782488562869419}, "'attn_factor'"),
        ("qwen3", {**YARN, "low_freq_factor": 0, "notes": {"by": "me"}}, "'low_freq_factor', 'notes'"),
        ("llama", {"rope_type": "dynamic", "factor": 2.0, "alpha": 1000.0}, "'alpha'"),
        ("llama", {"rope_type": "default", "factor": 4.0, "rope_dim": 8}, "'factor', 'rope_dim'"),
        ("llama", {**LONGROPE, "short_mscale": 1.2, "long_mscale": 1.3}, "'short_mscale', 'long_mscale'"),
        ("mistral", HALF, "'partial_rotary_factor'"),
        ("qwen2", {"mrope_section": [4, 6, 6]}, "'mrope_section'"),
    ],
)
def test_what_transformers_ignores_gets_one_warning(model_type, block, names):
    config = config_of(model_type, block, head_dim=32, max_position_embeddings=256)
    before = repr(config.rope_parameters)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = AscendRotaryEmbedding.from_config(config)
    assert [str(warning.message).split(" in the ")[0] for warning in caught] == [f"ignoring {names}"]
    assert repr(config.rope_parameters) == before
    for length in (16, 17, 300):
        assert_same_rows(module, transformers_rotary(config), torch.arange(length)[None])


@pytest.mark.filterwarnings("ignore:ignoring 'long_factor'")
def test_phimoe_switches_as_the_installed_transformers_does():
    block = {**LONGROPE, "short_mscale": 1.2, "long_mscale": 1.3}
    config = config_of("phimoe", block, head_dim=32, max_position_embeddings=256)
    module = AscendRotaryEmbedding.from_config(config)
    for length in (16, 17, 300):
        assert_same_rows(module, transformers_rotary(config), torch.arange(length)[None])


def test_sections_that_split_a_pair_are_refused():
    config = config_of("hunyuan_vl_text", {"mrope_section": [4, 4, 4, 4]}, head_dim=32)
    with pytest.raises(ValueError, match="by different axes"):
        AscendRotaryEmbedding.from_config(config)
