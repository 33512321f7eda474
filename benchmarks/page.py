"""Rewrites the tables of docs/benchmarks.md from the saved results. Run it as `python -m benchmarks.page`.

A table follows a comment such as `<!-- table: rotary attention -->`, which names its groups.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.results import Figures, Group

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
TABLE = re.compile(r"(<!-- table: ([\w ]+) -->\n)(?:\n(?:\|.*\n)+)?")
_TITLES = {"avx512": "AVX-512", "npu": "Ascend"}  # other stems are written in capitals

Saved = dict[str, dict[str, Group]]


def with_tables(text: str, saved: Saved) -> str:
    """Fill in each table of `text`. The one named "machines" says where the figures were measured."""
    columns = {_TITLES.get(stem, stem.upper()): groups for stem, groups in saved.items()}

    def filled(match: re.Match[str]) -> str:
        return match[1] + (
            _machines(columns) if match[2] == "machines" else _figures(columns, match[2].split())
        )

    return TABLE.sub(filled, text)


def _machines(columns: Saved) -> str:
    setups: dict[tuple[str, str, str], list[str]] = {}
    for title, groups in columns.items():
        for name, group in groups.items():
            setups.setdefault((title, group["hardware"], group["versions"]), []).append(name)
    lines = [(*setup, ", ".join(sorted(names))) for setup, names in setups.items()]
    return _table(("Machine", "Hardware", "Versions", "Groups"), lines)


def _figures(columns: Saved, names: list[str]) -> str:
    """Set the machines side by side, with one line for each piece of work and peer."""
    titles = [title for title, groups in columns.items() if any(name in groups for name in names)]
    cells: dict[tuple[str, str, str], dict[str, Figures]] = {}
    for name in names:
        for title in titles:
            for row in columns[title][name]["rows"] if name in columns[title] else ():
                cells.setdefault((name, row["work"], row["peer"]), {})[title] = row
    lines = [
        (work, peer, *(cell for title in titles for cell in _cells(own.get(title))))
        for (_, work, peer), own in cells.items()
    ]
    headings = (heading for title in titles for heading in (f"Ours, {title}", f"Peer, {title}", "Ratio"))
    return _table(("Work", "Peer", *headings), lines)


def _cells(row: Figures | None) -> tuple[str, str, str]:
    if row is None or not row["peer"]:
        return row["ours"] if row else "", "", ""
    ratio = f"**{row['ratio']:.{2 if row['ratio'] < 10 else 0}f}**{' ↓' if row['lower_is_better'] else ''}"
    return row["ours"], row["theirs"], ratio


def _table(header: Sequence[str], lines: Sequence[Iterable[str]]) -> str:
    if not lines:
        return ""
    return "\n" + "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def rewrite() -> None:
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), results.read()), encoding="utf-8")


if __name__ == "__main__":
    rewrite()
