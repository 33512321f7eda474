"""What the command prints: text on stdout, and rates and progress on stderr."""

import os
import sys
from typing import Any

from tqdm import tqdm

from models.cli import ranks


class Stdout:
    """Notes a closed pipe rather than raising, so that all ranks can stop at the same step."""

    def __init__(self) -> None:
        self._closed = False

    def write(self, text: str) -> None:
        try:
            print(text, end="", flush=True)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
            self._closed = True

    def is_closed(self) -> bool:
        """Every rank must ask together."""
        return ranks.from_first(self._closed)


def report(text: str) -> None:
    if ranks.is_first():
        tqdm.write(text, file=sys.stderr)


def progress(total: int, unit: str, wanted: bool) -> Any:
    """A bar on stderr, if that is a terminal."""
    return tqdm(total=total, unit=unit, leave=False, disable=None if wanted and ranks.is_first() else True)
