"""Between text and tokens: encoding what users typed, and decoding an answer as it arrives."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

Message = dict[str, str]


def encode_chat(tokenizer: Any, messages: Sequence[Message]) -> list[int]:
    """Applies the chat template. A message that spells a special token gets its letters, not the token."""
    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template; use --raw to continue plain text")
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    spelt = re.compile("|".join(map(re.escape, specials)) or "(?!)")
    marker = uuid.uuid4().hex

    def hide(match: re.Match[str]) -> str:
        return f"{marker}{specials.index(match[0])}{marker}"

    hidden = [{**message, "content": spelt.sub(hide, message["content"])} for message in messages]
    try:
        rendered = tokenizer.apply_chat_template(hidden, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template may raise whatever it likes
        raise ValueError(f"the chat template refused the conversation: {error}") from error
    tokens: list[int] = []
    for i, piece in enumerate(rendered.split(marker)):
        literal = i % 2 == 1
        text = specials[int(piece)] if literal else piece
        tokens += tokenizer.encode(text, add_special_tokens=False, split_special_tokens=literal)
    return tokens


class TextStream:
    """Turns tokens into pieces of text that never split a character nor show part of a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str], continues: Sequence[int] = ()) -> None:
        """`continues` are the tokens before the text, which decide whether it starts with a space."""
        self._tokenizer, self._stops = tokenizer.backend_tokenizer, stops
        self._decoder = DecodeStream(list(continues), skip_special_tokens=True)
        self._pending: list[int] = []  # tokens that have not made a whole character yet
        self._held = ""  # may turn out to begin a stop string
        self.stopped = False

    def feed(self, token: int) -> str:
        self._pending.append(token)
        try:
            piece = self._decoder.step(self._tokenizer, token)
        except Exception:  # with byte fallback, a broken character respells the bytes that were shown
            self._decoder = DecodeStream(skip_special_tokens=True)
            piece = self._decoder.step(self._tokenizer, self._pending)
        if piece:
            self._pending = []
        return self._release(piece or "", final=False)

    def finish(self) -> str:
        """Whatever was being held back."""
        if self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._pending, skip_special_tokens=True), final=True)

    def _release(self, piece: str, final: bool) -> str:
        text = self._held + piece
        end = len(text)
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            end, self.stopped = min(found), True
        elif not final:
            end -= max(
                (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n])), default=0
            )
        self._held = text[end:]
        return text[:end]
