"""The table in a transformers model: when `patch` swaps it, and as `RotaryEmbedding`."""

import copy

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from layers import AscendRotaryEmbedding
from layers.hf import RotaryEmbedding, patch, unpatch
from layers.hf.rotary import RotaryAdapter
from tests.layers.hf.census import attention_calls, tiny_config, tiny_model
from tests.support.checkpoints import YARN, assert_same_logits, padded_batch, small_model


@pytest.mark.parametrize(
    "family", ["llama", "internlm3", "cohere", "gpt_oss", "deepseek_v2", "gemma3_text", "qwen3_5_text"]
)
@torch.no_grad()
def test_assigned_to_a_model(family, monkeypatch):
    if family not in CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    model, ids = tiny_model(tiny_config(CONFIG_MAPPING[family])), padded_batch(9, 9)[0]
    expected, names = model(ids).logits, list(model.state_dict())
    kind = type(model.model.rotary_emb)
    ours = model.model.rotary_emb = RotaryEmbedding(model.config)
    monkeypatch.setattr(kind, "forward", None)  # so that only our table can give the rows
    assert_same_logits(model(ids).logits, expected)
    assert list(model.state_dict()) == names
    assert unpatch(patch(model)).model.rotary_emb is ours
    assert isinstance(ours, RotaryEmbedding)


def test_a_config_without_a_rotary_embedding_is_refused():
    with pytest.raises(ValueError, match="'gpt2' config: transformers has no rotary module"):
        RotaryEmbedding(AutoConfig.for_model("gpt2"))
    with pytest.raises(ValueError, match="expected a transformers config, got dict"):
        RotaryEmbedding({})


def test_the_plain_module_points_here():
    model = small_model("llama")
    model.model.rotary_emb = AscendRotaryEmbedding.from_config(model.config)
    with pytest.raises((TypeError, ValueError), match=r"layers\.hf\.RotaryEmbedding"):
        model(padded_batch(4)[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda rotary: rotary.inv_freq[-1:].mul_(1.001),
        lambda rotary: setattr(rotary, "attention_scaling", 1.01),
        lambda rotary: rotary.config.rope_parameters.update(rope_theta=50.0),
        lambda rotary: rotary.config.rope_parameters.update(rope_type="new"),
    ],
)
@torch.no_grad()
def test_a_module_that_differs_from_its_config_stays(change):
    model, ids = small_model("mistral"), padded_batch(20)[0]
    own = model.model.rotary_emb
    change(own)
    expected = model(ids).logits
    with attention_calls() as calls:
        assert torch.allclose(patch(model)(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert calls
    assert not isinstance(own, RotaryAdapter)


def test_a_cast_does_not_round_the_table():
    model = small_model("mistral")
    x, positions = torch.ones(1), torch.tensor([[0, 77, 5000]])
    expected = model.model.rotary_emb(x, positions)
    assert_same_logits(patch(model.bfloat16()).model.rotary_emb(x, positions), expected)


@torch.no_grad()
def test_a_key_that_transformers_ignores_gets_one_warning():
    rule = {name: value for name, value in YARN.items() if "mscale" not in name} | {"attn_factor": 0.878}
    original, ids = small_model("qwen3", rope_parameters=rule), padded_batch(9)[0]
    with pytest.warns(UserWarning, match="attn_factor") as warned:
        patched = patch(copy.deepcopy(original))
    assert len(warned) == 1
    assert isinstance(patched.model.rotary_emb, RotaryAdapter)
    assert_same_logits(patched(ids).logits, original(ids).logits)
