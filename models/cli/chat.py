"""Runs an interactive conversation, and keeps its cache between turns."""

import contextlib
import signal
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence

from models.cache import DecoderCache
from models.cli import distributed
from models.cli.answers import Answer, Answering, note_if_cut
from models.cli.engine import Engine
from models.cli.messages import Message
from models.cli.output import Stdout, report
from models.cli.prompts import Prompt, limit_for
from models.cli.terminal import turns
from models.cli.tokenization import PromptTooLong
from models.generation.model_runner import new_cache
from models.generation.scheduler import expected_length
from models.generation.speculative.drafter import MAX_DRAFT_TOKENS, Drafter
from models.generation.speculative.proposers import shared_length
from models.generation.streaming import drafter_for

_ROLLBACK = 512  # under a window; a template that rewrites more than this costs a new prefill
_HELP = """\
/clear  start anew, with the same --system and --file
/help   list these commands
/bye    end the chat, as Ctrl-D does
Ctrl-C stops an answer. Any other line goes to the model."""


class Conversation:
    def __init__(self, engine: Engine, documents: str) -> None:
        """`documents` go before the first turn, and stay in the conversation with it."""
        self._engine, self._documents = engine, documents
        self._messages: list[Message] = []
        self._cache: DecoderCache | None = None
        self._drafter: Drafter | None = None
        self._cached: Sequence[int] = ()

    def _cache_for(self, tokens: Sequence[int]) -> DecoderCache:
        """Rewind the cache to what it shares with `tokens`: a template may respell or drop earlier text."""
        engine = self._engine
        if self._cache is not None:
            shared = shared_length(self._cached, tokens[:-1])
            with contextlib.suppress(ValueError):  # too far back for a window
                self._cache.rewind(self._cache.length - shared)
                return self._cache
        needed = expected_length(len(tokens), engine.budget(len(tokens)))
        length = 2 * needed if engine.arguments.compile else None
        self._drafter = drafter_for(engine.model, engine.draft, engine.sampler, 1, length)
        return new_cache(engine.model, length, MAX_DRAFT_TOKENS if self._drafter else 0, _ROLLBACK)

    def reply(
        self, text: str, show: Callable[[str], None], interrupted: Callable[[], bool]
    ) -> tuple[Answer | None, str]:
        """Return the answer, and a line of statistics."""
        tokens = self._engine.encoder.encode(Prompt(text, history=self._messages).after(self._documents))
        self._cache = self._cache_for(tokens)
        reused, answering = self._cache.length, Answering(self._engine, show, interrupted)
        try:
            (answer,) = answering.run([tokens], 1, len(tokens), self._cache, self._drafter)
        except KeyboardInterrupt:
            self._cached = tokens[: self._cache.length]
            return None, "stopped during prefill; this turn is dropped"
        self._cached = (tokens + array("i", answer.tokens))[: self._cache.length]
        written = set(answer.tokens) - self._engine.stop_tokens
        self._messages += [Message("user", text), Message("assistant", answer.text, written)]
        return answer, f"{reused} tokens from the cache, {answering.rates}"


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[Callable[[], bool]]:
    """Only note Ctrl-C, so that all ranks stop at the same step and the answer so far is kept."""
    pressed = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: pressed.set())
    try:
        yield lambda: distributed.from_first(pressed.is_set())
    finally:
        signal.signal(signal.SIGINT, previous)


def chat(engine: Engine, stdout: Stdout, documents: str) -> None:
    conversation = Conversation(engine, documents)
    lines = turns(limit_for(engine.arguments)) if distributed.is_first() else iter(())
    while (prompt := distributed.from_first(next(lines, None))) is not None:
        match prompt.strip():
            case "":
                pass
            case "/bye":
                return
            case "/help":
                report(_HELP)
            case "/clear":
                conversation = Conversation(engine, documents)
                report("the conversation is cleared")
            case _:
                _take_turn(engine, conversation, prompt, stdout)
                if stdout.is_closed():
                    return


def _take_turn(engine: Engine, conversation: Conversation, text: str, stdout: Stdout) -> None:
    try:
        with _noting_interrupts() as interrupted:
            answer, statistics = conversation.reply(
                text, stdout.write, lambda: interrupted() or stdout.is_closed()
            )
    except PromptTooLong as error:
        report(f"error: {error}; /clear starts anew")
        return
    stdout.write("\n")
    if not stdout.is_closed():
        if answer is not None:
            note_if_cut(engine, answer)
        report(statistics)
