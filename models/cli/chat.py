"""An interactive conversation that keeps its cache between turns."""

import contextlib
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import takewhile

from models.cache import DecoderCache
from models.cli import ranks
from models.cli.engine import Engine, PromptTooLong, rates
from models.cli.output import Stdout, report
from models.cli.prompts import decode_text
from models.cli.text import Message

_ROLLBACK = 512  # under a window; a template that rewrites more than this costs a new prefill


class Conversation:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._messages: list[Message] = engine.opening()
        self._cache: DecoderCache | None = None
        self._cached: list[int] = []
        self._room = 0  # of the fixed cache that --compile needs

    def _cache_for(self, tokens: list[int]) -> DecoderCache:
        """Rewound to what it shares with `tokens`, since a template may respell or drop earlier text."""
        arguments, needed = self._engine.arguments, len(tokens) + self._engine.budget(len(tokens))
        fills_up = arguments.compile and not arguments.window
        if self._cache is not None and not (fills_up and needed > self._room):
            shared = sum(takewhile(bool, map(operator.eq, self._cached, tokens[:-1])))
            with contextlib.suppress(ValueError):  # too far back for a window
                self._cache.rewind(self._cache.length - shared)
                return self._cache
        self._room = 2 << needed.bit_length()
        return self._engine.model.new_cache(
            rollback=_ROLLBACK, max_length=self._room if arguments.compile else None
        )

    def reply(self, prompt: str, show: Callable[[str], None], interrupted: Callable[[], bool]) -> str:
        """Gives a line of statistics."""
        tokens = self._engine.encode(prompt, self._messages)
        self._cache = self._cache_for(tokens)
        reused = self._cache.length
        try:
            (answer,) = self._engine.answer([tokens[reused:]], show, self._cache, interrupted)
        except KeyboardInterrupt:
            self._cached = tokens[: self._cache.length]
            return "stopped while reading; this turn is dropped"
        self._cached = (tokens + answer.tokens)[: self._cache.length]
        self._messages += [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": answer.text},
        ]
        return f"{reused} tokens from the cache, {rates([answer])}"


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[Callable[[], bool]]:
    """Ctrl-C is only noted, so that it never lands halfway through a step and its cache writes."""
    pressed = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield lambda: ranks.from_first(pressed.is_set())
    finally:
        signal.signal(signal.SIGINT, previous)


def _read_turn() -> str | None:
    if not ranks.is_first():
        return None
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.buffer.readline()
    return decode_text(line, "the input").removesuffix("\n") if line else None


def chat(engine: Engine, stdout: Stdout) -> None:
    conversation = Conversation(engine)
    while (prompt := ranks.from_first(_read_turn())) is not None:
        if not prompt.strip():
            continue
        try:
            with _noting_interrupts() as interrupted:
                statistics = conversation.reply(
                    prompt, stdout.write, lambda: interrupted() or stdout.is_closed()
                )
        except PromptTooLong as error:
            report(f"error: {error}")
            continue
        stdout.write("\n")
        if stdout.is_closed():
            return
        report(statistics)
