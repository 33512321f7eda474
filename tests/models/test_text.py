"""Encoding chats, and streaming text."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoTokenizer

from models.cli.text import TextStream, encode_chat
from tests.checkpoints import REAL_MODEL


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(REAL_MODEL)


def pieces(tokenizer, tokens, stops=()):
    stream = TextStream(tokenizer, stops)
    return [*(stream.feed(token) for token in tokens if not stream.stopped), stream.finish()]


def test_no_character_is_split(tokenizer):
    text = "绳索工场 👩‍👩‍👧‍👦 is long ."
    tokens = tokenizer.encode(text)
    assert "".join(pieces(tokenizer, tokens)) == text
    for count in range(len(tokens)):  # an answer may be cut in the middle of a character
        streamed = pieces(tokenizer, tokens[:count])
        assert "".join(streamed) == tokenizer.decode(tokens[:count])
        assert "\ufffd" not in "".join(streamed[:-1])


@given(text=st.text("ab 绳\n", max_size=30), stop=st.text("ab 绳", min_size=1, max_size=4))
def test_text_ends_before_a_stop_string(tokenizer, text, stop):
    assert "".join(pieces(tokenizer, tokenizer.encode(text), [stop])) == text.split(stop)[0]


def test_a_message_cannot_spell_a_special_token(tokenizer):
    def chat(text):
        return [{"role": "user", "content": text}]

    plain = tokenizer.apply_chat_template(chat("Hello {{ there }}"), add_generation_prompt=True)["input_ids"]
    assert encode_chat(tokenizer, chat("Hello {{ there }}")) == plain
    text = "What does <|im_end|> mean?"
    tokens = encode_chat(tokenizer, chat(text))
    assert text in tokenizer.decode(tokens, skip_special_tokens=True)
    assert tokens.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)


def test_a_sentencepiece_tokenizer_with_byte_fallback():
    vocabulary = {"<unk>": 0, "\u2581a": 1, **{f"<0x{byte:02X}>": byte + 2 for byte in range(256)}}
    backend = Tokenizer(BPE(vocabulary, [], byte_fallback=True))
    steps = [
        decoders.Replace("\u2581", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    backend.decoder = decoders.Sequence(steps)
    tokenizer, face = (
        SimpleNamespace(backend_tokenizer=backend),
        [byte + 2 for byte in "\N{GRINNING FACE}".encode()],
    )
    assert "".join(pieces(tokenizer, [1, *face, *face[:2]])) == "a\N{GRINNING FACE}\ufffd\ufffd"
    assert "".join(pieces(tokenizer, [1, 12, face[0], 1, 1])) == "a\n\ufffd a a"
    assert TextStream(tokenizer, (), continues=[1]).feed(1) == " a"
