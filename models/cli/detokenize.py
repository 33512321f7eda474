"""Decodes an answer as it arrives."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Turns tokens into pieces of text that never split a character nor show part of a stop string.

    Special tokens are text like any other, so leave out the one that ends the answer.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str], continues: Sequence[int] = ()) -> None:
        """`continues` are the tokens before the text, which decide whether it starts with a space."""
        self._tokenizer, self._stops = tokenizer.backend_tokenizer, stops
        # A few will do, if they do not begin in the middle of a character.
        tails = (list(continues[-count:]) for count in range(4, 8))
        tail = next((tail for tail in tails if not self._decode(tail).endswith(_BROKEN)), [])
        self._decoder = DecodeStream(tail, skip_special_tokens=False)
        self._pending: list[int] = []  # tokens that have not made a whole character yet
        self._held = ""  # may turn out to begin a stop string
        self.stopped = False

    def feed(self, token: int) -> str:
        self._pending.append(token)
        try:
            piece = self._decoder.step(self._tokenizer, token)
        except Exception:  # with byte fallback, a broken character respells the bytes that were shown
            self._decoder = DecodeStream(skip_special_tokens=False)
            piece = self._decoder.step(self._tokenizer, self._pending)
        if piece:
            self._pending = []
        return self._release(piece or "", final=False)

    def finish(self) -> str:
        """Return the text that was being held back."""
        if self.stopped:
            return ""
        return self._release(self._decode(self._pending), final=True)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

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
