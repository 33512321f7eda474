"""The length of rows that are not padded, beside rows that are."""

from hypothesis import given, settings
from hypothesis import strategies as st

from layers.cache.padded_length import PaddedLength


@settings(max_examples=150)
@given(data=st.data())
def test_length_and_rewind_equal_those_of_a_padded_batch(data):
    padded, columns, lengths = [[], []], PaddedLength(((0, (0, 0)),)), (0, 0)
    for action in data.draw(st.lists(st.sampled_from(["prompts", "step", "rewind", "select"]), max_size=12)):
        if action == "rewind":
            column = data.draw(st.integers(0, len(padded[0])))
            padded, (columns, lengths) = [row[:column] for row in padded], columns.rewound(lengths, column)
        elif action == "select":
            rows = data.draw(st.lists(st.integers(0, len(padded) - 1), min_size=1, max_size=3))
            padded, columns = [padded[row] for row in rows], columns.selected(lengths, rows)
            lengths = tuple(lengths[row] for row in rows)
        else:
            counts = [1 if action == "step" else data.draw(st.integers(0, 3)) for _ in padded]
            columns = columns if action == "step" else columns.marked(lengths)
            padded = [row + [0] * (max(counts) - n) + [1] * n for row, n in zip(padded, counts, strict=True)]
            lengths = tuple(map(sum, zip(lengths, counts, strict=True)))
        assert (columns.length(lengths), lengths) == (len(padded[0]), tuple(map(sum, padded)))


def test_level_rows_add_no_marks():
    columns = PaddedLength(((0, (0, 0)),))
    for length in range(50):
        columns = columns.marked((length + 3, length))
    assert len(columns.marks) == 2
