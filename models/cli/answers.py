"""Turns the tokens of running prompts into answers, in the order of the prompts."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from models.cache import DecoderCache
from models.cli.detokenize import TextStream
from models.cli.engine import Engine
from models.cli.output import progress
from models.generation.model_runner import PREFILL_CHUNK, ModelRunner, new_cache
from models.generation.scheduler import Request, Scheduler, Step, arrived, expected_length
from models.generation.speculative.drafter import MAX_DRAFT_TOKENS, Drafter
from models.generation.streaming import drafter_for

_MOST_ROWS_AHEAD = 256  # of the cache, for prompts that have not arrived yet and may never


@dataclass
class Answer:
    prompt: Sequence[int]  # without what was cached
    new_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "interrupted"
    prefill_seconds: float = 0.0  # from when it got its place until the first new token
    decode_seconds: float = 0.0  # from then until the last

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass
class Rates:
    """Counts tokens and seconds. A round counts as prefill if any prompt is prefilled in it."""

    prompt_tokens: int = 0
    new_tokens: int = 0
    decoded: int = 0  # in the other rounds
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    verified: int = 0
    accepted: int = 0

    def __str__(self) -> str:
        prefill = f"prompt tokens at {self.prompt_tokens / self.prefill_seconds:.1f} tokens/s"
        decoding = f" at {self.decoded / self.decode_seconds:.1f} tokens/s" if self.decoded else ""
        draft = f", {self.accepted} of {self.verified} draft tokens accepted" if self.verified else ""
        return f"{self.prompt_tokens} {prefill}, {self.new_tokens} new tokens{decoding}{draft}"


class Answering:
    """Answers some prompts. `show` gets the first answer's text as it arrives.

    `interrupted` is asked after every token. It ends the answers early, or, during the first prefill,
    raises KeyboardInterrupt between two chunks. Without `keep` the answers hold no tokens and no text,
    so an endless one takes no memory.
    """

    def __init__(
        self, engine: Engine, show: Callable[[str], None], interrupted: Callable[[], bool], keep: bool = True
    ) -> None:
        self._engine, self._show, self._interrupted, self._keep = engine, show, interrupted, keep
        self._open: dict[int, tuple[Answer, TextStream, float]] = {}  # with the time that each began
        self._failure: Exception | None = None
        self._is_prefilling = self._has_ended = False
        self._waited = 0.0  # seconds for prompts, since the last token
        self.rates = Rates()

    def run(
        self,
        prompts: Iterable[Sequence[int]],
        batch_size: int,
        longest: int,
        cache: DecoderCache | None = None,
        drafter: Drafter | None = None,
        ready: Callable[[], bool] = lambda: True,
    ) -> Iterator[Answer]:
        """Yield the answers in order, taking a prompt only when a row is free.

        `ready` says whether the next prompt can be had at once. It is waited for only if no other is running.
        With `--compile` the cache starts out with room for a prompt of `longest` tokens.

        With a `cache` there is one prompt, which starts with the tokens that the cache holds. A `drafter` may
        then know them too, from earlier runs.
        """
        engine, waiting = self._engine, self._until_one_fails(prompts)
        if first := deque(arrived(waiting, batch_size, ready, wait=True)):
            cached, tokens = 0 if cache is None else cache.length, sum(map(len, first))
            rows = len(first) if self._has_ended else max(len(first), min(batch_size, _MOST_ROWS_AHEAD))
            model, compile, recycled = engine.model, engine.arguments.compile, cache is None
            if cache is None:
                longest = max(longest, *map(len, first))
                length = expected_length(longest, engine.budget(longest)) if compile else None
                drafter = drafter_for(model, engine.draft, engine.sampler, rows, length)
                cache = new_cache(model, length, MAX_DRAFT_TOKENS if drafter else 0)
            scheduler = Scheduler(
                ModelRunner(model, cache, rows, compile), engine.sampler, engine.stop_tokens,
                batch_size=rows, recycled=recycled, drafter=drafter,
            )  # fmt: skip
            requests = self._requests(first, waiting, cached)
            for step in self._timed(
                scheduler.steps(requests, lambda: bool(first) or ready()), tokens - cached
            ):
                if self._take(step):
                    scheduler.finish(step.row)
                while self._open and self._open[oldest := next(iter(self._open))][0].finish_reason:
                    yield self._open.pop(oldest)[0]
            if drafter is not None:
                self.rates.verified, self.rates.accepted = drafter.pop_counts()
        if self._failure is not None:
            raise self._failure

    def _until_one_fails(self, prompts: Iterable[Sequence[int]]) -> Iterator[Sequence[int]]:
        """Hold an error back, so that a bad line in a pipe does not cost the answers before it."""
        try:
            yield from prompts
        except ValueError as error:
            self._failure = error
        self._has_ended = True

    def _requests(
        self, first: deque[Sequence[int]], waiting: Iterator[Sequence[int]], cached: int
    ) -> Iterator[Request]:
        engine, arguments = self._engine, self._engine.arguments
        for number in count():
            start = time.perf_counter()
            if (tokens := first.popleft() if first else next(waiting, None)) is None:
                return
            self._waited += time.perf_counter() - start
            answer = Answer(tokens[cached:] if cached else tokens)
            text = TextStream(engine.tokenizer, arguments.stop, tokens if arguments.raw else ())
            self._open[number] = answer, text, time.perf_counter()
            self._is_prefilling = True
            self.rates.prompt_tokens += len(answer.prompt)
            yield Request(answer.prompt, engine.budget(len(tokens)), tokens[:cached], engine.seed(number))

    def _timed(self, steps: Iterator[Step], first_tokens: int) -> Iterator[Step]:
        rates, start = self.rates, time.perf_counter()
        with self._watching_prefill(first_tokens):
            step: Step | None = next(steps)
        prefilling, previous_row = True, -1
        while step is not None:
            if self._is_prefilling or step.row <= previous_row:  # a new round
                prefilling, self._is_prefilling = self._is_prefilling, False
            seconds, self._waited = time.perf_counter() - start - self._waited, 0.0
            rates.new_tokens += 1
            if prefilling:
                rates.prefill_seconds += seconds
            else:
                rates.decoded, rates.decode_seconds = rates.decoded + 1, rates.decode_seconds + seconds
            yield step
            start, previous_row, step = time.perf_counter(), step.row, next(steps, None)

    def _take(self, step: Step) -> bool:
        """Add a token to its answer, and say whether that is then finished."""
        answer, text, began = self._open[step.row]
        answer.new_tokens += 1
        if answer.new_tokens == 1:
            answer.prefill_seconds = time.perf_counter() - began
        piece = "" if step.finish_reason == "stop" else text.feed(step.token)
        if step.finish_reason or self._interrupted() or text.stopped:
            piece += text.finish()
            answer.finish_reason = "stop" if text.stopped else step.finish_reason or "interrupted"
            answer.decode_seconds = time.perf_counter() - began - answer.prefill_seconds
        if self._keep:
            answer.tokens.append(step.token)
            answer.pieces.append(piece)
        if step.row == 0:
            self._show(piece)
        return answer.finish_reason is not None

    @contextlib.contextmanager
    def _watching_prefill(self, tokens: int) -> Iterator[None]:
        with progress(tokens, "token", wanted=tokens > PREFILL_CHUNK) as bar:

            def advance(model: object, inputs: Any, logits: object) -> None:
                bar.update(inputs[0].numel())
                if self._interrupted():
                    raise KeyboardInterrupt

            with self._engine.model.register_forward_hook(advance):
                yield


def note_if_cut(engine: Engine, answer: Answer) -> None:
    if answer.finish_reason == "length" and answer.new_tokens == engine.arguments.max_new_tokens:
        engine.note(f"an answer was cut at --max-new-tokens {answer.new_tokens}")
    elif answer.finish_reason == "length":
        engine.note("an answer was cut at the end of the model's context; see --rope-scaling and --window")
