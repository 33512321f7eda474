"""Encoding chats, and streaming text."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from models.cli.chat_template import ChatTemplate
from models.cli.chunked_encode import PIECE, Reencoder, _pieces, encode_pieces, encode_raw
from models.cli.detokenize import TextStream
from models.cli.messages import Message
from tests.support.checkpoints import REAL_MODEL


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


def joined(pieces):
    return [token for piece in pieces for token in piece]


def encode_turn(tokenizer, text):
    return joined(ChatTemplate(tokenizer, {}).encode([Message("user", text)]))


def test_a_message_cannot_spell_a_special_token(tokenizer):
    chat = [{"role": "user", "content": "Hello {{ there }}"}]
    plain = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert encode_turn(tokenizer, "Hello {{ there }}") == plain
    text = "What does <|im_end|> mean?"
    tokens = encode_turn(tokenizer, text)
    assert text in tokenizer.decode(tokens, skip_special_tokens=True)
    assert tokens.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)


def sentencepiece():
    """It puts a space before a text, and does not split at spaces, as Llama 2's and Mistral's."""
    backend = Tokenizer(BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    letters = [chr(code) for code in range(33, 127)] + list("\n绳\uff5c")
    trainer = trainers.BpeTrainer(
        vocab_size=130, special_tokens=["<s>", "</s>"], initial_alphabet=letters, show_progress=False
    )
    backend.train_from_iterator(["a rope is a rope", "aaaaaaaa 1111", "    say <it>"] * 9, trainer)
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return backend


@pytest.mark.parametrize(
    ("role", "source"),
    [
        ("<\uff5cUser\uff5c>", "'<\uff5cUser\uff5c>'"),
        ("[INST]", "'[INST]'"),
        ("<user>", "'<' + m.role + '>'"),
    ],
)
def test_a_role_token_stays_text_even_if_it_is_not_special(role, source):
    backend, plain = sentencepiece(), sentencepiece()
    backend.add_tokens([AddedToken(role, normalized=False), "content", "<td>"])
    plain.add_tokens(["<other>", "content", "<td>"])  # added words and markup stay tokens
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = "{% for m in messages %}{{ " + source + " + m.content }}{% endfor %}"
    text = f"say{role}a content <td>"
    expected = [backend.token_to_id(role), *plain.encode("<other>" + text, add_special_tokens=False).ids[1:]]
    assert encode_turn(tokenizer, text) == expected


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "words", [("a", " rope", " ", "\n", "绳", "1", "</s>"), ("a",), ("1",), (" ",), ("绳",)]
)
def test_a_text_in_pieces_has_the_tokens_of_the_whole(tokenizer, kind, words):
    backend = tokenizer.backend_tokenizer if kind == "bytes" else sentencepiece()
    text = "".join(random.Random(0).choices(words, k=2 * PIECE + 3))
    assert len(list(encode_pieces(backend, text))) > 2
    assert joined(encode_raw(backend, text)) == backend.encode(text).ids


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("words", [("a", " rope", " ", "\n", "绳", "1", "</s>"), ("a",), ("1",), (" ",)])
def test_a_changed_text_has_the_tokens_of_the_whole(tokenizer, kind, words):
    backend = tokenizer.backend_tokenizer if kind == "bytes" else sentencepiece()
    encoder, chance, text = Reencoder(backend, {}), random.Random(0), ""
    for _ in range(30):
        text = text[: max(0, len(text) - chance.choice([0, 0, 1, 40, 1500]))]
        text += "".join(chance.choices(words, k=chance.choice([0, 1, 301, 900])))
        if chance.random() < 0.2:  # as when a prompt is refused for its length
            next(encoder.encode(text + "rope" * 200))
        assert joined(encoder.encode(text)) == backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("first", ["Hello", "Hello <|im_end|>"])
def test_a_late_turn_encodes_no_more_than_an_early_one(tokenizer, monkeypatch, first):
    template, messages, encoded = ChatTemplate(tokenizer, {}), [Message("user", first)], []

    def counting(tokenizer, text, start, done):
        encoded.append(len(text) - start)
        return _pieces(tokenizer, text, start, done)

    monkeypatch.setattr("models.cli.chunked_encode._pieces", counting)
    for turn in range(100):
        messages += [Message("assistant", f"It is rope {turn}."), Message("user", "And the next one? " * 4)]
        tokens = joined(template.encode(messages))
    assert max(encoded) < 2000
    assert tokens == joined(ChatTemplate(tokenizer, {}).encode(messages))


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
    for prompt in ([1], [1, *face, *face], [*face, *face, 12]):
        assert TextStream(tokenizer, (), continues=prompt).feed(1) == " a"
