"""`--check` and `--chat` on the newer families."""

import pytest

from tests.checkpoints import small_model
from tests.models.test_prompts import pipe, tokenizer  # noqa: F401


@pytest.fixture
def folder_of(tmp_path, tokenizer):  # noqa: F811
    def save(family):
        small_model(family, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return tmp_path

    return save


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4", "deepseek_v4", "qwen2_5_vl", "qwen3_vl_moe"])
def test_check_agrees_with_transformers(in_process, folder_of, family):
    flags = "--prompt", "Why is rope twisted?", "--max-new-tokens", 6, "--check", "--explain"
    assert "all 6 tokens equal those of transformers" in in_process("--model", folder_of(family), *flags).err


def test_check_says_that_transformers_needs_the_tower(in_process, tmp_path, tokenizer):  # noqa: F811
    small_model("qwen3_vl", vocab_size=len(tokenizer)).model.language_model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert (
        "without its vision tower"
        in in_process("--model", tmp_path, "--prompt", "x", "--check", status=1).err
    )


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v4"])
def test_a_chat_rewinds_its_state_where_the_template_drops_text(in_process, folder_of, pipe, family):  # noqa: F811
    folder, length = folder_of(family), ("--max-new-tokens", 8)
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:"
    (folder / "chat_template.jinja").write_text(template)
    pipe(b"Why is rope \ntwisted?\n")
    out, err = in_process("--model", folder, "--chat", *length)
    assert "\n12 tokens from the cache" in err
    assert out.endswith(in_process("--model", folder, "--prompt", "Why is rope twisted?", *length).out)
