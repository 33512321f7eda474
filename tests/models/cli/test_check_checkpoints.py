"""`--check` on checkpoints and adapters that transformers cannot load without help."""

import pytest
from safetensors.torch import load_file

from tests.support.adapters import needs_newer_transformers, trained_by_peft
from tests.support.checkpoints import small_model
from tests.support.command import random_model, tokenizer  # noqa: F401
from tests.support.folders import CONFIG, WEIGHTS, edit_json, edit_tensors

FLAGS = "--raw", "--prompt", "Why is rope twisted?", "--max-new-tokens", 4, "--check"
AGREED, OUR_VALUES = "all 4 tokens equal those of transformers", "on ropewalk's values"
BITSANDBYTES = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # PEFT's own copies of what it loads
@pytest.mark.parametrize(
    ("family", "growth", "settings"),
    [
        pytest.param("deepseek_v3", 0, {"target_modules": "all-linear"}, marks=needs_newer_transformers),
        ("qwen3_5", 0, {}),  # trained with its vision tower
        ("qwen2", 6, {"use_dora": True, "trainable_token_indices": [7, 9]}),
        ("qwen3", 6, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("qwen3", -6, {"target_modules": ["embed_tokens"]}),
    ],
)
def test_an_adapter_is_checked_against_peft(in_process, tmp_path, tokenizer, family, growth, settings):
    base = small_model(family, vocab_size=len(tokenizer) - growth)
    base.save_pretrained(tmp_path / "base")
    trained_by_peft(base, tmp_path / "base", tmp_path, len(tokenizer), **settings)
    tokenizer.save_pretrained(tmp_path)
    notes = in_process("--model", tmp_path, *FLAGS).err
    assert AGREED in notes and OUR_VALUES not in notes


@pytest.mark.parametrize(
    ("family", "changes", "renamed"),
    [
        ("deepseek_v3", {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "absent.Config"}}, ()),
        ("qwen3_vl", BITSANDBYTES, ()),
        ("qwen3", {}, ("model.", "lm_head.")),
        ("qwen3", {}, ("lm_head.",)),
    ],
)
def test_other_names_and_stale_settings(in_process, tmp_path, tokenizer, family, changes, renamed):
    small_model(family, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    edit_json(tmp_path / CONFIG, **changes)
    tensors = {
        name: x.clone() for name, x in load_file(tmp_path / WEIGHTS).items() if name.startswith(renamed)
    }
    edit_tensors(tmp_path, dict.fromkeys(tensors) | {f"_orig_mod.{name}": x for name, x in tensors.items()})
    notes = in_process("--model", tmp_path, *FLAGS).err
    assert AGREED in notes and (OUR_VALUES in notes) == bool(renamed)


def test_peft_is_asked_for_though_the_config_names_bitsandbytes(in_process, random_model, monkeypatch):
    edit_json(random_model / CONFIG, **BITSANDBYTES)
    trained_by_peft(small_model("qwen3"), random_model, random_model / "adapter")
    monkeypatch.setattr("models.cli.check.is_peft_available", lambda: False)
    assert "needs the peft package" in in_process("--model", random_model / "adapter", *FLAGS, status=1).err
