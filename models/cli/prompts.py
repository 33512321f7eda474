"""Reads what the user sends: prompts from the flags, a file or standard input, and the texts of `--file`."""

import argparse
import contextlib
import io
import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

# In characters. The first is about two million tokens, which is past every supported model's context.
MOST_CHARACTERS, MOST_WITH_WINDOW = 8_000_000, 1_000_000_000
_BLOCK = 2**20
# Bad bytes get through the decoder, so that the error can say where they are.
_DECODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": None}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Prompt(NamedTuple):
    text: str
    origin: str = "the prompt"  # for messages

    def after(self, documents: str) -> "Prompt":
        return Prompt(documents + self.text, f"{self.origin} with --file") if documents else self


class Prompts:
    """Iterates over the prompts, holding one line of a `--prompt-file` at a time.

    Attributes:
        documents: What `--file` puts before each prompt.
        count: None for the lines of a pipe, which can be iterated only once.
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._file: Path | None = arguments.prompt_file
        self._limit = limit_for(arguments)
        self._given = [Prompt(text) for text in arguments.prompt or ()]
        paths = [path for path in (*arguments.file, self._file) if path is not None]
        self._reads_stdin = arguments.chat or any(path == "-" or _is_stdin(path) for path in paths)
        self.documents = "".join(_read_whole(path, self._limit) + "\n\n" for path in arguments.file)
        if not (self._given or self._file or arguments.chat):
            if sys.stdin is None or sys.stdin.isatty() or _has_ranks():
                raise ValueError(
                    "no prompt: give --prompt, --prompt-file or --chat, or pipe one to a single process"
                )
            self._given, self._reads_stdin = [Prompt(_read_whole("-", self._limit, "prompt"))], True
        piped = self._file is not None and not stat.S_ISREG(self._file.stat().st_mode)
        if piped and _has_ranks():
            raise ValueError(f"several ranks cannot share {self._file}; give a regular file")
        self.count = None if piped else sum(1 for _ in self)  # which also checks every line

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self._given) if self._file is None else _read_lines(self._file, self._limit)

    def leave_stdin_unread(self) -> bool:
        """Whether standard input is a pipe or file that may hold text. Nothing is taken from it."""
        if self._reads_stdin or sys.stdin is None:
            return False
        with contextlib.suppress(OSError, ValueError):
            status = os.fstat(descriptor := sys.stdin.fileno())
            if stat.S_ISFIFO(status.st_mode):
                poll = select.poll()
                poll.register(descriptor, select.POLLIN)
                return poll.poll(0) != [(descriptor, select.POLLHUP)]  # which is closed and empty
            return stat.S_ISREG(status.st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        return False


def limit_for(arguments: argparse.Namespace) -> int:
    return MOST_WITH_WINDOW if arguments.window else MOST_CHARACTERS


def standard_input() -> TextIO:
    """Call it once, before anything is read."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise ValueError("standard input is closed")
    sys.stdin.reconfigure(**_DECODING)
    return sys.stdin


def read_text(stream: TextIO, origin: str, limit: int, *, line: bool) -> str | None:
    """The next line or all the rest, without a BOM or the last line end. None at the end of the stream."""
    blocks, size = [], 0
    while block := stream.readline(_BLOCK) if line else stream.read(_BLOCK):
        blocks.append(checked_text(block, origin))
        size += len(block)
        if size - block.endswith("\n") > limit:
            advice = "" if limit == MOST_WITH_WINDOW else "; slide over a longer text with --window"
            raise ValueError(f"{origin} is longer than the limit of {limit:,} characters{advice}")
        if line and block.endswith("\n"):
            break
    if not blocks:
        return None
    blocks[0] = blocks[0].removeprefix("\ufeff")
    blocks[-1] = blocks[-1].removesuffix("\n")
    return "".join(blocks)


def checked_text(text: str, origin: str) -> str:
    if found := _NOT_TEXT.search(text):
        byte = ord(found[0]) & 0xFF
        cause = f"the stray byte {byte:#x}" if byte else "NUL bytes, as UTF-16 does"
        raise ValueError(f"{origin} is not UTF-8 text: it has {cause}")
    return text


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def _read_whole(path: str, limit: int, what: str = "text") -> str:
    if path == "-" and _has_ranks():
        raise ValueError("several ranks cannot share standard input; give --file a regular file")
    origin = "standard input" if path == "-" else path
    with contextlib.nullcontext(standard_input()) if path == "-" else Path(path).open(**_DECODING) as stream:
        text = read_text(stream, origin, limit, line=False) or ""
    if is_blank(text):
        raise ValueError(f"{origin} holds no {what}")
    return text


def _read_lines(path: Path, limit: int) -> Iterator[Prompt]:
    number, found = 1, False
    with path.open(**_DECODING) as stream:
        while (text := read_text(stream, origin := f"line {number} of {path}", limit, line=True)) is not None:
            number += 1
            if not is_blank(text):
                found = True
                yield Prompt(text, origin)
    if not found:
        raise ValueError(f"{path} holds no prompt")


def _is_stdin(path: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(Path(path).stat(), os.fstat(0))
    return False


def _has_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1
