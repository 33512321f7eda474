"""Keeps the benchmark's figures in `results/`, in one JSON file for each instruction set or device."""

import json
from pathlib import Path
from typing import TypedDict

FOLDER = Path(__file__).with_name("results")


class Figures(TypedDict):
    """Holds one row without its target. `peer` is empty if the row has only a bound to compare with."""

    work: str
    peer: str
    ours: str
    theirs: str
    ratio: float
    lower_is_better: bool


class Group(TypedDict):
    hardware: str
    versions: str
    rows: list[Figures]


def read() -> dict[str, dict[str, Group]]:
    """Return the groups of each file, by its stem."""
    return {path.stem: json.loads(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("*.json"))}


def measured_on(stem: str, hardware: str) -> dict[str, Group]:
    """Return those groups of a file that were measured on `hardware`."""
    return {name: group for name, group in read().get(stem, {}).items() if group["hardware"] == hardware}


def save(stem: str, name: str, group: Group) -> None:
    """Replace one group of a file, and drop those from other hardware, so that a column is one machine's.

    An interruption leaves the file as it was.
    """
    groups = measured_on(stem, group["hardware"]) | {name: group}
    FOLDER.mkdir(exist_ok=True)
    draft = FOLDER / f"{stem}.tmp"
    draft.write_text(json.dumps(groups, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(FOLDER / f"{stem}.json")
