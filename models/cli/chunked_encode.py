"""Encodes text a piece at a time, since a tokenizer takes some 200 bytes for each character."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence

from tokenizers import Tokenizer

PIECE = 2**15  # characters
_MARGIN = 2**9  # characters beside a cut, which may change the tokens on its other side


def encode_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield the tokens of `text`, with none added. Pieces overlap, so the cuts do not show in the tokens."""
    return (tokens for tokens, _ in _pieces(tokenizer, text, 0, 0))


class Reencoder:
    """Encodes a text that changes mostly at its end, in pieces, and only from the change on."""

    def __init__(self, tokenizer: Tokenizer, renumbered: Mapping[int, int]) -> None:
        """The tokens that are keys of `renumbered` come out as its values."""
        self.tokenizer, self._renumbered = tokenizer, renumbered
        # The last text, and those of its tokens that were asked for, with the character where each starts.
        self._text, self._tokens, self._starts = "", array("i"), array("q")

    def encode(self, text: str) -> Iterator[Sequence[int]]:
        starts, old = self._starts, self._text
        same = bisect_left(range(len(old)), True, key=lambda last: not text.startswith(old[: last + 1]))
        last = bisect_left(starts, same - _MARGIN) - 1
        start = done = 0
        if last > 0 and starts[last] > _MARGIN:
            done = starts[last]
            start = starts[bisect_left(starts, done - _MARGIN)]
        kept = bisect_left(starts, done)
        del self._tokens[kept:], starts[kept:]
        self._text = text
        yield self._tokens[:]
        for tokens, own in _pieces(self.tokenizer, text, start, done):
            tokens = [self._renumbered.get(token, token) for token in tokens]
            self._tokens.extend(tokens)
            starts.extend(own)
            yield tokens


def _pieces(tokenizer: Tokenizer, text: str, start: int, done: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the tokens from character `done` on, and their starts. The first piece begins at `start`."""
    while True:
        encoding = tokenizer.encode(text[start : start + PIECE], add_special_tokens=False)
        starts = [start + offsets[0] for offsets in encoding.offsets]
        first = bisect_left(starts, done)
        if start < done and done not in starts[first : first + 1]:  # a token lies across the cut
            start = done
            continue
        if start + PIECE >= len(text):
            yield encoding.ids[first:], starts[first:]
            return
        last = bisect_left(starts, start + PIECE - _MARGIN)
        yield encoding.ids[first:last], starts[first:last]
        if last == len(starts):
            start = done = start + PIECE
        else:
            done = starts[last]
            start = max(starts[bisect_left(starts, done - _MARGIN)], start + 1)


def encode_raw(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """Yield the pieces of `text`, between the tokens that the tokenizer puts round any text."""
    sample = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    before, after = (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
    yield before
    yield from encode_pieces(tokenizer, text)
    yield after
