"""Text to tokens, a piece at a time, since a tokenizer takes some 200 bytes for each character."""

from bisect import bisect_left
from collections.abc import Iterator

from tokenizers import Tokenizer

PIECE = 2**15  # characters
_MARGIN = 2**9  # characters beside a cut, which may change the tokens on its other side


def encode_pieces(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The tokens of `text`, with none added. Pieces overlap, so the cuts do not show in the tokens."""
    start = done = 0  # where the piece starts, and the text that has no tokens yet
    while True:
        encoding = tokenizer.encode(text[start : start + PIECE], add_special_tokens=False)
        starts = [start + offsets[0] for offsets in encoding.offsets]
        first = bisect_left(starts, done)
        if start < done and done not in starts[first : first + 1]:  # a token lies across the cut
            start = done
            continue
        if start + PIECE >= len(text):
            yield encoding.ids[first:]
            return
        last = bisect_left(starts, start + PIECE - _MARGIN)
        yield encoding.ids[first:last]
        if last == len(starts):
            start = done = start + PIECE
        else:
            done = starts[last]
            start = max(starts[bisect_left(starts, done - _MARGIN)], start + 1)


def encode_raw(tokenizer: Tokenizer, text: str) -> Iterator[list[int]]:
    """The same, between the tokens that the tokenizer puts round any text."""
    sample = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    before, after = (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])
    yield before
    yield from encode_pieces(tokenizer, text)
    yield after
