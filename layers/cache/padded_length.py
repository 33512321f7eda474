"""The one length that a cache shows for rows of unequal lengths: that of the same batch with padding.

No padding is stored. Between two marks, the tokens that each row gained count as aligned to the right.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import add, gt, sub

Lengths = tuple[int, ...]


@dataclass(frozen=True)
class PaddedLength:
    marks: tuple[tuple[int, Lengths], ...]  # a column, and each row's length there
    peak: int = 0  # the greatest length before the latest rewind

    def length(self, lengths: Lengths) -> int:
        column, marked = self.marks[-1]
        return column + max(map(sub, lengths, marked))

    def marked(self, lengths: Lengths) -> "PaddedLength":
        """Add a mark, so that all that comes next stands to the right of all that is here."""
        (column, marked), end = self.marks[-1], self.length(lengths)
        if end == column:
            return self
        # Where every row gained as much, the stretch before is still aligned if it takes this one in.
        level = len(self.marks) > 1 and min(map(sub, lengths, marked)) == end - column
        return replace(self, marks=(*(self.marks[:-1] if level else self.marks), (end, lengths)))

    def padded(self, lengths: Lengths, mask: Sequence[Sequence[bool]]) -> "PaddedLength":
        """Count a step that stores only the real tokens of each row, which stand where `mask` says."""
        start, marks = self.length(lengths), list(self.marked(lengths).marks)
        columns = list(zip(*mask, strict=True))
        for number, (real, following) in enumerate(
            zip(columns, [*columns[1:], None], strict=True), start + 1
        ):
            lengths = tuple(map(add, lengths, real))
            if following is None or any(map(gt, real, following)):
                marks.append((number, lengths))
        return replace(self, marks=tuple(marks))

    def rewound(self, lengths: Lengths, column: int) -> tuple["PaddedLength", Lengths]:
        marks = list(self.marked(lengths).marks)
        peak = max(self.peak, marks[-1][0])
        while marks[-1][0] > column:
            end, at_end = marks.pop()
            lengths = tuple(max(a, b - (end - column)) for a, b in zip(marks[-1][1], at_end, strict=True))
        return PaddedLength(tuple(marks), peak)._ending_at(column, lengths), lengths

    def selected(self, lengths: Lengths, rows: Sequence[int]) -> "PaddedLength":
        marks = tuple((column, tuple(marked[row] for row in rows)) for column, marked in self.marks)
        return PaddedLength(marks, self.peak)._ending_at(
            self.length(lengths), tuple(lengths[row] for row in rows)
        )

    def _ending_at(self, column: int, lengths: Lengths) -> "PaddedLength":
        return (
            self if self.length(lengths) == column else replace(self, marks=(*self.marks, (column, lengths)))
        )
