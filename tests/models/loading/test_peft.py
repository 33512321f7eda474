"""Adapters that PEFT itself makes and saves, against the logits that it gives with them."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import models
from tests.support.adapters import ADAPTER, SETTINGS, SEVEN, needs_newer_transformers, trained_by_peft
from tests.support.checkpoints import VOCAB, assert_same_logits, padded_batch, small_model
from tests.support.folders import WEIGHTS, assert_loads_as, edit_json
from tests.support.quantized import codes_of, quantize

STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
TABLES = ["embed_tokens", "lm_head"]


def assert_same_as_peft(folder, peer):
    """The base is found by the name that PEFT noted. The last token is in the text."""
    model, size = models.load(folder), len(peer.get_input_embeddings().weight)
    ids = torch.tensor([[5, size - 1, 9, 3, 40, size - 2, 11, 60, 7, 8, 21, 33]])
    assert_same_logits(model(ids), peer(input_ids=ids).logits)
    assert model.config.vocab_size == models.load(folder, device="meta").config.vocab_size == size
    return model


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((x, SEVEN) for x in ("qwen3_moe", "qwen3_next", "deepseek_v3")),
        *((x, "all-linear") for x in ("qwen3_moe", "qwen3_next", "qwen2_moe", "qwen3_5_moe", "qwen4_exp")),
        *(
            pytest.param(x, "all-linear", marks=needs_newer_transformers)
            for x in ("deepseek_v2", "deepseek_v3", "deepseek_v32")
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "seven",
)
def test_the_usual_targets_on_a_model_with_experts(saved, tmp_path, family, targets):
    peer = trained_by_peft(*saved(family), tmp_path, target_modules=targets)
    if family in ("qwen3_moe", "qwen3_next", "deepseek_v3"):
        assert any(".experts.base_layer.lora_A" in name for name in load_file(tmp_path / ADAPTER))
    assert_same_as_peft(tmp_path, peer)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"target_parameters": STACKS[:1], "use_rslora": True}),
        ("qwen3_moe", {"target_parameters": STACKS[1:], "rank_pattern": {"experts.down_proj": 1}}),
        ("qwen3_moe", {"target_parameters": ["gate.weight"], "alpha_pattern": {"gate.weight": 1}}),
        ("qwen3_moe", {"modules_to_save": ["experts", "gate"]}),
        ("qwen3_vl_moe", {"target_parameters": STACKS}),
        ("qwen4_exp", {"target_parameters": STACKS}),
        ("deepseek_v4", {"target_modules": ["q_b_proj"], "target_parameters": [*STACKS, "attn_hc.fn"]}),
        ("llama", {"use_dora": True, "target_modules": [*SEVEN, *TABLES], "bias": "all"}),
        ("qwen2", {"use_dora": True, "target_modules": [*SEVEN, "embed_tokens"], "use_rslora": True}),
        ("deepseek_v3", {"use_dora": True, "target_modules": ["kv_b_proj", "o_proj"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"]}),  # tied, and only one of the two changes
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"trainable_token_indices": [9, 5]}),
        ("qwen2", {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [3]}}),
        ("qwen3", {"trainable_token_indices": {"lm_head": [3]}}),
        ("qwen3", {"init_lora_weights": "mica"}),
    ],
)
def test_the_settings_of_peft(saved, tmp_path, family, settings):
    assert_same_as_peft(tmp_path, trained_by_peft(*saved(family), tmp_path, **settings))


@pytest.mark.parametrize("size", [VOCAB + 6, VOCAB - 6])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {}),
        ("qwen3", {}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen3", {"modules_to_save": TABLES}),
        ("qwen2", {"target_modules": ["embed_tokens"]}),
        ("qwen3", {"target_modules": TABLES, "use_dora": True}),
        ("qwen2", {"trainable_token_indices": [VOCAB - 7]}),
        ("qwen3_5", {"modules_to_save": TABLES}),
    ],
)
def test_a_resized_vocabulary(saved, tmp_path, family, settings, size):
    assert_same_as_peft(tmp_path, trained_by_peft(*saved(family), tmp_path, size, **settings))


def test_a_resized_head_that_peft_did_not_save(saved, tmp_path):
    """It saves no untied head if only the embedding is a target. One that shrank can be cut from the base."""
    peer = trained_by_peft(*saved("qwen3"), tmp_path, VOCAB - 6, target_modules=["embed_tokens"])
    assert_same_as_peft(tmp_path, peer)
    trained_by_peft(*saved("qwen3"), tmp_path, VOCAB + 6, target_modules=["embed_tokens"])
    with pytest.raises(ValueError, match=r"has 103 tokens, but lm_head\.weight has the shape \[97, 48\]"):
        models.load(tmp_path)


def test_a_resized_vocabulary_where_tokens_choose_the_experts(saved, tmp_path):
    """transformers does not resize DeepSeek-V4's table of experts, so a new token has none."""
    settings = {"target_modules": ["q_b_proj"], "modules_to_save": TABLES}
    assert_same_as_peft(tmp_path, trained_by_peft(*saved("deepseek_v4"), tmp_path, VOCAB - 6, **settings))
    trained_by_peft(*saved("deepseek_v4"), tmp_path, VOCAB + 6, **settings)
    with pytest.raises(ValueError, match=r"has 103 tokens, but \S+\.tid2eid has the shape \[97, 3\]"):
        models.load(tmp_path)


@pytest.mark.parametrize("inner_size", [20, 24, 48])
def test_experts_as_peft_laid_them_out_before_0_19_1(tmp_path, inner_size):
    """It factored each matrix's transpose. With the last two sizes, only the version tells for one stack."""
    base = small_model("qwen3_moe", moe_intermediate_size=inner_size)
    base.save_pretrained(tmp_path / "base")
    peer = trained_by_peft(base, tmp_path / "base", tmp_path, target_parameters=STACKS)
    assert_same_as_peft(tmp_path, peer)
    stored = {name: x.clone() for name, x in load_file(tmp_path / ADAPTER).items()}
    for name in [name for name in stored if ".experts." in name and "lora_A" in name]:
        a, b = stored[name].unflatten(0, (8, -1)), stored[name.replace("_A", "_B")].unflatten(1, (-1, 8))
        stored[name] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        stored[name.replace("_A", "_B")] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(stored, tmp_path / ADAPTER)
    edit_json(tmp_path / SETTINGS, peft_version="0.18.1")
    assert_same_as_peft(tmp_path, peer)


@needs_newer_transformers
def test_an_adapter_from_when_each_expert_was_a_module(saved, tmp_path):
    """transformers 4 had no stacks of experts. PEFT converts such an adapter as it loads it."""
    import peft

    (base, folder), stored = saved("qwen3_moe"), {}
    for name, weight in load_file(folder / WEIGHTS).items():
        if name.split(".")[-2] in SEVEN:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            stored[f"{module}.lora_A.weight"] = torch.randn(3, weight.shape[1]) / 9
            stored[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 3) / 9
    assert any(".experts.7.up_proj." in name for name in stored)
    save_file(stored, tmp_path / ADAPTER)
    peft.LoraConfig(r=3, target_modules=SEVEN, base_model_name_or_path=str(folder)).save_pretrained(tmp_path)
    peer = peft.PeftModel.from_pretrained(type(base).from_pretrained(folder), tmp_path)
    assert_same_as_peft(tmp_path, peer)


def test_a_merged_model_is_quantized_and_saved_like_any_other(saved, tmp_path):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    peer = trained_by_peft(*saved("qwen3_moe"), adapter, VOCAB + 6, target_modules="all-linear")
    models.load(adapter).save_pretrained(merged)
    ids = padded_batch(12)[0]
    assert_same_logits(AutoModelForCausalLM.from_pretrained(merged)(ids).logits, peer(ids).logits)
    ours, theirs = (models.load(folder, quantize="int8") for folder in (adapter, merged))
    assert codes_of(ours) == codes_of(theirs) != {}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("unrounded_inputs")
def test_dora_and_a_smaller_vocabulary_on_a_quantized_base(saved, tmp_path):
    base = quantize(saved("llama")[0], tmp_path, "gptq", r".*(_proj|lm_head)\.weight")
    settings = {"target_modules": ["q_proj", "embed_tokens"], "use_dora": True}
    peer = trained_by_peft(base, tmp_path, tmp_path / "adapter", VOCAB - 6, **settings)
    assert "lm_head.weight" in codes_of(assert_same_as_peft(tmp_path / "adapter", peer))


def test_names_from_a_wrapped_peft_models_state_dict(saved, tmp_path):
    settings = {"use_dora": True, "modules_to_save": ["lm_head"], "alpha_pattern": {"^model.layers.1.*": 1}}
    peer = trained_by_peft(*saved("qwen3"), tmp_path, **settings)
    trained = {f"module.actor.{name}": x for name, x in peer.state_dict().items() if ".default" in name}
    save_file(trained, tmp_path / ADAPTER)
    assert_loads_as(tmp_path, peer)
