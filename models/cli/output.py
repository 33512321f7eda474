"""Prints text on stdout, and rates, warnings and progress on stderr."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TextIO

from tqdm import tqdm

from models.cli import distributed, pipes


class Stdout:
    """Notes a closed pipe rather than raising, so that all ranks can stop at the same step."""

    def __init__(self) -> None:
        self._closed = False

    def write(self, text: str) -> None:
        try:
            print(text, end="", flush=True)
        except OSError as error:
            if not pipes.is_broken(error):
                raise
            _discard(sys.stdout)
            self._closed = True

    def is_closed(self) -> bool:
        """Say whether the first rank's pipe is closed. Every rank must ask together."""
        return distributed.from_first(self._closed)


def report(text: str) -> None:
    if distributed.is_first():
        try:
            tqdm.write(text, file=sys.stderr)
        except OSError:  # nobody reads the notes, which is no reason to stop answering
            _discard(sys.stderr)


def notes() -> Callable[[str], None]:
    """Build a function that reports each warning only once."""
    return functools.cache(lambda text: report(f"warning: {text}"))


def _discard(stream: TextIO) -> None:
    """Point a stream at the null device, or the flush at exit would fail and change the exit status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def progress(total: int | None, unit: str, wanted: bool) -> Any:
    """Show a bar on stderr, if that is a terminal."""
    return tqdm(
        total=total, unit=unit, leave=False, disable=None if wanted and distributed.is_first() else True
    )
