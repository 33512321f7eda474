"""A small tokenizer, model and pipe for the tests of the command."""

import os
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from models.generation.scheduler import Request
from tests.support.checkpoints import small_model

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"
    "{% if enable_thinking is false %}[/THINK]{% endif %}"
)

SPECIAL = ["<eos>", "<end>", "[THINK]", "[/THINK]", "<|im_end|>"]


@pytest.fixture(scope="module")
def tokenizer():
    backend = Tokenizer(
        BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(
        [AddedToken(f"<{role}>", normalized=False) for role in ("system", "user", "assistant")]
    )
    backend.enable_truncation(8)  # as a training run leaves it
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)


@pytest.fixture
def random_model(tmp_path, tokenizer):
    small_model("qwen3", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "random")
    tokenizer.save_pretrained(tmp_path / "random")
    return tmp_path / "random"


@pytest.fixture
def pipe(monkeypatch):
    """Makes standard input a pipe that holds `data`."""

    def fill(data):
        reading, writing = os.pipe()
        os.write(writing, data)
        os.close(writing)
        monkeypatch.setattr(sys, "stdin", os.fdopen(reading))

    return fill


@pytest.fixture
def sent(monkeypatch):
    """The tokens of every prompt that reaches the model."""
    rows = []

    def recording(prompt, *others):
        rows.append(list(prompt))
        return Request(prompt, *others)

    monkeypatch.setattr("models.cli.answers.Request", recording)
    return rows
