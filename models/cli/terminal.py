"""Reads the turns of a chat, with line editing and history on a terminal."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator

from models.cli import pipes
from models.cli.prompts import checked_text, read_text

_ORIGIN = "the input"


def turns(limit: int) -> Iterator[str]:
    stream = sys.stdin
    while (line := _typed() if stream.isatty() else read_text(stream, _ORIGIN, limit, line=True)) is not None:
        yield line


def _typed() -> str | None:
    """`input` prompts and echoes on stdout. If that is redirected, stderr stands in for it meanwhile."""
    with contextlib.nullcontext() if os.isatty(1) else pipes.stdout_on_stderr():
        with contextlib.suppress(ImportError):  # some builds of Python lack it
            importlib.import_module("readline")  # the import is what makes `input` edit lines
        try:
            return checked_text(input("> "), _ORIGIN)
        except EOFError:
            return None
