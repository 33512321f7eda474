"""The command on the newer families: `--check`, `--chat`, `--adapter` and the tokenizer."""

import json
import re

import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, Qwen2Tokenizer

import models
from models.cli.arguments import parse_arguments
from models.cli.engine import Engine
from models.cli.prompts import Prompt
from tests.support.adapters import QUERY, adapt
from tests.support.checkpoints import DECODERS, STATEFUL, VISION, small_model
from tests.support.command import (
    pipe,  # noqa: F401
    random_model,  # noqa: F401
    tokenizer,  # noqa: F401
)
from tests.support.folders import edit_json


@pytest.fixture
def folder_of(tmp_path, tokenizer):
    def save(family):
        small_model(family, vocab_size=len(tokenizer)).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return tmp_path

    return save


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4", "deepseek_v4", "qwen2_5_vl", "qwen3_vl_moe"])
def test_check_agrees_with_transformers(in_process, folder_of, family):
    flags = "--prompt", "Why is rope twisted?", "--max-new-tokens", 6, "--check", "--explain"
    assert "all 6 tokens equal those of transformers" in in_process("--model", folder_of(family), *flags).err


def test_check_says_that_transformers_needs_the_tower(in_process, tmp_path, tokenizer):
    small_model("qwen3_vl", vocab_size=len(tokenizer)).model.language_model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()  # the refusal comes first
    assert (
        "without its vision tower"
        in in_process("--model", tmp_path, "--prompt", "x", "--check", status=1).err
    )


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v4"])
def test_a_chat_rewinds_its_state_where_the_template_drops_text(in_process, folder_of, pipe, family):
    folder, length = folder_of(family), ("--max-new-tokens", 8)
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}:"
    (folder / "chat_template.jinja").write_text(template)
    pipe(b"Why is rope \ntwisted?\n")
    out, err = in_process("--model", folder, "--chat", *length)
    assert "\n12 tokens from the cache" in err
    assert out.endswith(in_process("--model", folder, "--prompt", "Why is rope twisted?", *length).out)


@pytest.mark.parametrize("declared", ["Qwen2Tokenizer", None])
@pytest.mark.parametrize("family", [*DECODERS, *STATEFUL, *VISION])
def test_the_tokens_are_those_of_auto_tokenizer(tmp_path, family, declared):
    """Qwen2's class splits a word before a combining mark, and Qwen3.5's merges this one into a token."""
    word = "\u0930\u0938\u094d\u0938\u0940"
    ((spelt, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(word)
    merges = [(spelt[:i], spelt[i]) for i in range(1, len(spelt))]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    Qwen2Tokenizer({piece: i for i, piece in enumerate(pieces)}, merges).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=declared)
    small_model(family, vocab_size=320).save_pretrained(tmp_path)
    engine, text = Engine(parse_arguments(["--model", str(tmp_path), "--raw"])), f"{word} is 123 ropes"
    expected = AutoTokenizer.from_pretrained(tmp_path)
    assert type(engine.tokenizer) is type(expected)
    assert list(engine.encoder.encode(Prompt(text))) == expected.encode(text)


def test_the_adapter_flag(in_process, folder_of, tokenizer):
    folder, prompt = folder_of("qwen3"), torch.tensor([tokenizer.encode("rope")])
    plain, tuned = (small_model("qwen3", vocab_size=len(tokenizer)) for _ in range(2))
    adapt(tuned, folder, {QUERY: (4, 30)}, lora_alpha=120)
    flags, texts = ("--model", folder, "--raw", "--prompt", "rope", "--max-new-tokens", 8, "--json"), []
    assert re.search(f"--adapter {folder}.*--adapter none", in_process(*flags, status=1).err)
    for peer, more in ((plain, ("--adapter", "none", "--check")), (tuned, ("--adapter", folder))):
        texts.append(tokenizer.decode(peer.generate(prompt, max_new_tokens=8, do_sample=False)[0, 4:]))
        assert json.loads(in_process(*flags, *more).out)["text"] == texts[-1]
    assert texts[0] != texts[1]


def test_an_adapters_own_tokenizer_needs_no_config(folder_of, tokenizer):
    base = folder_of("qwen3")
    adapt(small_model("qwen3"), base / "adapter", {QUERY: (4, 3)})
    tokenizer.save_pretrained(base / "adapter")
    edit_json(base / "adapter" / "tokenizer_config.json", eos_token="a")
    engine = Engine(parse_arguments(["--model", str(base), "--adapter", str(base / "adapter")]))
    assert engine.tokenizer.eos_token == "a"


@pytest.mark.parametrize("code", ["int8", "int4"])
@pytest.mark.parametrize("is_ruined", [False, True])
def test_check_compares_with_the_unrounded_model(in_process, tmp_path, tokenizer, code, is_ruined):
    peer = small_model("qwen3", vocab_size=len(tokenizer)).requires_grad_(False)
    if is_ruined:  # an outlier in a channel that carries nothing, beside which all others round to zero
        peer.model.norm.weight.mul_(4)[0] = 0
        peer.lm_head.weight[:, 0] = 1e4
    peer.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = "--raw", "--prompt", "A rope", "--max-new-tokens", 1, "--check", "--quantize", code
    notes = in_process("--model", tmp_path, *flags, status=int(is_ruined)).err
    assert "all 1 tokens equal those of transformers" in notes

    prompt = torch.tensor([tokenizer.encode("A rope")])
    ids = peer.generate(prompt, max_length=32, do_sample=False)
    exact, rounded = peer(ids).logits[0].softmax(-1), models.load(tmp_path, quantize=code)(ids)[0].softmax(-1)
    printed = float(re.search(r"KL divergence from the unrounded model: (\S+) over 32 tokens", notes)[1])
    expected = torch.xlogy(exact, exact / rounded).sum(-1).mean().item()
    assert printed == pytest.approx(expected, rel=0.05)  # it is printed with two digits


@pytest.mark.parametrize(
    ("flags", "precision"), [([], "high"), (["--check"], "highest"), (["--dtype", "float32"], "highest")]
)
def test_the_precision_of_float32_products(in_process, random_model, flags, precision):
    in_process("--model", random_model, "--prompt", "A rope", "--max-new-tokens", 1, *flags)
    assert torch.get_float32_matmul_precision() == precision
