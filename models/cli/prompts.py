"""Reads what the user sends: prompts from the flags, a file or standard input, and the texts of `--file`."""

import argparse
import codecs
import contextlib
import io
import os
import re
import stat
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from models.cli import pipes
from models.cli.messages import Message, is_conversation, parse_conversation

# In characters. The first is about two million tokens, which is past every supported model's context.
MOST_CHARACTERS, MOST_WITH_WINDOW = 8_000_000, 1_000_000_000
_BLOCK = 2**20
_LINES_BLOCK = 2**13  # bytes of a file of lines that are read at once
# Bad bytes get through the decoder, so that the error can say where they are.
_DECODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": None}
_LINE_END = re.compile("\r\n|\r|\n")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Prompt(NamedTuple):
    """Holds the text to answer, which is the user's last turn if there is a `history`."""

    text: str
    origin: str = "the prompt"  # for errors
    history: Sequence[Message] = ()
    unread_keys: Sequence[str] = ()  # of a line of `--messages`

    def messages(self) -> list[Message]:
        return [*self.history, Message("user", self.text)]

    def after(self, documents: str) -> "Prompt":
        """Put `documents` before the user's first turn."""
        if not documents:
            return self
        messages = self.messages()
        first = [message.role for message in messages].index("user")
        messages[first] = Message("user", documents + messages[first].content)
        return Prompt(messages[-1].content, f"{self.origin} with --file", messages[:-1], self.unread_keys)


class Prompts:
    """Iterates over the prompts, holding only a few lines of a file at a time.

    Attributes:
        documents: `--file` puts this text before each prompt.
        count: It is None for the lines of a pipe, which can be iterated only once.
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._file: Path | str | None = arguments.prompt_file or arguments.messages
        self._parse = _as_conversation if arguments.messages else _as_text
        self._limit = limit_for(arguments)
        self._lines: _Lines | None = None
        self._given = [Prompt(text) for text in arguments.prompt or ()]
        paths = [path for path in (*arguments.file, self._file) if path is not None]
        self._reads_stdin = arguments.chat or any(path == "-" or _is_stdin(path) for path in paths)
        self.documents = "".join(read_whole(path, self._limit) + "\n\n" for path in arguments.file)
        if arguments.chat:
            _prepare_stdin()
        elif not (self._given or self._file):
            if sys.stdin is None or sys.stdin.isatty() or _has_ranks():
                raise ValueError(
                    "no prompt: give --prompt, --prompt-file, --messages or --chat, "
                    "or pipe one to a single process"
                )
            self._given, self._reads_stdin = [_piped_prompt(self._limit)], True
        piped = self._file is not None and (
            self._file == "-" or not stat.S_ISREG(Path(self._file).stat().st_mode)
        )
        if self._file and piped and _has_ranks():
            raise ValueError(f"several ranks cannot share {_name_of(self._file)}; give a regular file")
        self.count = None if piped else sum(1 for _ in self)  # which also checks every line

    def __iter__(self) -> Iterator[Prompt]:
        if self._file is None:
            return iter(self._given)
        self._lines = _Lines(self._file, self._limit, self._parse)
        return self._lines

    def is_ready(self) -> bool:
        """Say whether the latest iterator can give its next prompt, or end, without waiting for a pipe."""
        return self._lines is None or self._lines.is_ready()

    def leave_stdin_unread(self) -> bool:
        """Say whether standard input is a pipe or file that may hold text. Nothing is taken from it."""
        if self._reads_stdin or sys.stdin is None:
            return False
        with contextlib.suppress(OSError, ValueError):
            status = os.fstat(descriptor := sys.stdin.fileno())
            if stat.S_ISFIFO(status.st_mode):
                return not pipes.has_ended(descriptor)
            return stat.S_ISREG(status.st_mode) and os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        return False


class _Lines(Iterator[Prompt]):
    """Yields the lines of a file that are not blank. It splits them itself: `readline` can only wait."""

    def __init__(self, path: Path | str, limit: int, parse: Callable[[str, str], Prompt]) -> None:
        self._name, self._limit, self._parse = _name_of(path), limit, parse
        self._file = io.FileIO(os.dup(_prepare_stdin().fileno()) if path == "-" else path)
        weakref.finalize(self, self._file.close)
        self._decoder = codecs.getincrementaldecoder(_DECODING["encoding"])(_DECODING["errors"])
        self._whole: deque[Prompt | ValueError] = deque()  # an error waits for its turn
        self._begun: list[str] = []  # the blocks of a line whose end has not come
        self._number, self._size = 1, 0  # of that line
        self._after_return = self._found = False

    def __next__(self) -> Prompt:
        while not (self._whole or self._file.closed):
            self._read()
        if not self._whole:
            raise StopIteration
        if isinstance(line := self._whole.popleft(), ValueError):
            raise line
        return line

    def is_ready(self) -> bool:
        while not (self._whole or self._file.closed):
            if pipes.would_wait(self._file.fileno()):
                return False
            self._read()
        return True

    def _read(self) -> None:
        """Take what has arrived, and wait only if nothing has."""
        data = self._file.read(_LINES_BLOCK)
        text = self._decoder.decode(data, final=not data)
        # A CR ends its line at once, so the LF of a pair may come with the next block.
        *ended, rest = _LINE_END.split(text.removeprefix("\n" if self._after_return else ""))
        self._after_return = text.endswith("\r")
        try:
            for block in ended:
                self._add(block, ends_line=True)
            self._add(rest, ends_line=not data)
            if not (data or self._found):
                raise ValueError(f"{self._name} holds no prompt")
        except ValueError as error:
            self._whole.append(error)
            self._file.close()
        if not data:
            self._file.close()

    def _add(self, block: str, ends_line: bool) -> None:
        origin = f"line {self._number} of {self._name}"
        self._begun.append(checked_text(block, origin))
        self._size += len(block)
        _check_size(self._size, origin, self._limit)
        if ends_line:
            text = "".join(self._begun).removeprefix("\ufeff")
            self._begun, self._number, self._size = [], self._number + 1, 0
            if not is_blank(text):
                self._found = True
                self._whole.append(self._parse(text, origin))


def _as_conversation(line: str, origin: str) -> Prompt:
    (*history, last), unread_keys = parse_conversation(line, origin)
    return Prompt(last.content, origin, history, unread_keys)


def _as_text(line: str, origin: str) -> Prompt:
    if is_conversation(line):
        raise ValueError(f"{origin} is a conversation in JSON; give the file to --messages instead")
    return Prompt(line, origin)


def _piped_prompt(limit: int) -> Prompt:
    text = read_whole("-", limit, "prompt")
    if all(is_conversation(line[0]) for line in re.finditer(r"\S.*", text)):
        raise ValueError("standard input holds conversations in JSON; read it with --messages -")
    return Prompt(text)


def limit_for(arguments: argparse.Namespace) -> int:
    return MOST_WITH_WINDOW if arguments.window else MOST_CHARACTERS


def _prepare_stdin() -> TextIO:
    """Set standard input to UTF-8. Call this once, before anything is read."""
    if not isinstance(sys.stdin, io.TextIOWrapper):
        raise ValueError("standard input is closed")
    sys.stdin.reconfigure(**_DECODING)
    return sys.stdin


def read_text(stream: TextIO, origin: str, limit: int, *, line: bool) -> str | None:
    """Read a line or all the rest, without a BOM or the last line end. Return None at the stream's end."""
    blocks, size = [], 0
    while block := stream.readline(_BLOCK) if line else stream.read(_BLOCK):
        blocks.append(checked_text(block, origin))
        size += len(block)
        _check_size(size - block.endswith("\n"), origin, limit)
        if line and block.endswith("\n"):
            break
    if not blocks:
        return None
    blocks[0] = blocks[0].removeprefix("\ufeff")
    blocks[-1] = blocks[-1].removesuffix("\n")
    return "".join(blocks)


def _check_size(size: int, origin: str, limit: int) -> None:
    if size > limit:
        advice = "" if limit == MOST_WITH_WINDOW else "; slide over a longer text with --window"
        raise ValueError(f"{origin} is longer than the limit of {limit:,} characters{advice}")


def checked_text(text: str, origin: str) -> str:
    if found := _NOT_TEXT.search(text):
        byte = ord(found[0]) & 0xFF
        cause = f"the stray byte {byte:#x}" if byte else "NUL bytes, as UTF-16 does"
        raise ValueError(f"{origin} is not UTF-8 text: it has {cause}")
    return text


def is_blank(text: str) -> bool:
    return not text or text.isspace()


def read_whole(path: str | Path, limit: int, what: str = "text") -> str:
    """Read a file without its last line end. The string "-" is standard input."""
    if path == "-" and _has_ranks():
        raise ValueError("several ranks cannot share standard input; give --file a regular file")
    origin = _name_of(path)
    with contextlib.nullcontext(_prepare_stdin()) if path == "-" else Path(path).open(**_DECODING) as stream:
        text = read_text(stream, origin, limit, line=False) or ""
    if is_blank(text):
        raise ValueError(f"{origin} holds no {what}")
    return text


def _name_of(path: str | Path) -> str:
    return "standard input" if path == "-" else str(path)


def _is_stdin(path: str | Path) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(Path(path).stat(), os.fstat(0))
    return False


def _has_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1
