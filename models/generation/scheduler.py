"""Batches continuously: assigns prompts to the rows of one cache, and decides what each round does."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, chain, count
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from layers._support.torch_state import without_gradients
from models.generation.model_runner import ModelRunner
from models.generation.sampler import NO_TOKEN, Sampler, SamplingState
from models.generation.speculative.drafter import Drafter
from models.parallel import agree_on

_RESERVED_TOKENS = 1024  # of an answer, which may well end long before max_new_tokens

_Item = TypeVar("_Item")


class Step(NamedTuple):
    """Holds one new token of one row. A row's last step has a `finish_reason`, and may be its stop token."""

    row: int
    token: int
    finish_reason: Literal["stop", "length"] | None


class Request(NamedTuple):
    prompt: Sequence[int]
    max_new_tokens: int
    earlier: Sequence[int] = ()  # tokens that are cached already, for a repetition penalty and a draft
    seed: int | None = None


@dataclass
class _Running:
    number: int  # of its request
    row: int  # of the cache
    pending: Sequence[int]  # tokens that the cache lacks
    left: int
    sampling: SamplingState
    is_prompt: bool = True


# The requests that reach one position of a step, and the logits for the next token of each.
_Position = tuple[list[_Running], Tensor]


def expected_length(prompt_tokens: int, max_new_tokens: int) -> int:
    """Count the tokens of a prompt and its answer that are worth making room for at once."""
    return prompt_tokens + min(max_new_tokens, _RESERVED_TOKENS)


def arrived(waiting: Iterator[_Item], most: int, ready: Callable[[], bool], wait: bool) -> Iterator[_Item]:
    """Yield up to `most` items, for as long as `ready` says that the next takes no waiting.

    With `wait`, the first one is waited for.
    """
    for number in range(most):
        if not ((wait and number == 0) or ready()) or (item := next(waiting, None)) is None:
            return
        yield item


class Scheduler:
    """Each round feeds every running request all its pending tokens, and then chooses one more for each.

    With a `drafter`, a round also verifies draft tokens, and yields one more token for each accepted one.
    If the cache is `recycled`, a finished request's row is emptied for the next. Otherwise request i goes on
    from row i. At most `batch_size` run at once.
    """

    def __init__(
        self, runner: ModelRunner, sampler: Sampler, stops: Collection[int], *, batch_size: int,
        recycled: bool, drafter: Drafter | None,
    ) -> None:  # fmt: skip
        self._runner, self._sampler, self._stops, self._drafter = runner, sampler, stops, drafter
        self._batch_size, self._recycled = batch_size, recycled
        self._running: dict[int, _Running] = {}  # by request number
        self._free_rows = list(range(runner.rows))  # a heap
        self._finished_rows: list[int] = []  # are emptied together, since that takes as long as for one
        self._lockstep = not recycled  # no row may get ahead where that would show

    def finish(self, number: int) -> None:
        """End a request. A caller may do so between two of its steps."""
        if (request := self._running.pop(number, None)) is not None and self._recycled:
            self._finished_rows.append(request.row)

    def steps(self, requests: Iterable[Request], ready: Callable[[], bool] = lambda: True) -> Iterator[Step]:
        """Yield new tokens, taking each request only when a row is free. `Step.row` counts the requests.

        `ready` says whether the next request can be had at once. It is waited for only if none is running.
        """
        waiting, previous = enumerate(requests), None
        while True:
            self._empty_finished_rows()
            room = self._batch_size - len(self._running)
            for number, new in arrived(waiting, room, ready, wait=not self._running):
                self._admit(number, new)
            if not self._running:
                return
            if not self._recycled and previous != (previous := list(self._running)):
                self._runner.align_rows()
            for running, logits in self._round(sorted(self._running.values(), key=lambda own: own.row)):
                tokens = self._choose(running, logits)
                for request, token in sorted(zip(running, tokens, strict=True), key=lambda x: x[0].number):
                    if request.number in self._running:
                        yield self._advance(request, token)

    def _empty_finished_rows(self) -> None:
        self._runner.truncate(dict.fromkeys(self._finished_rows, 0))
        for row in self._finished_rows:
            self._runner.expect(row, 0)
            heappush(self._free_rows, row)
        self._finished_rows.clear()

    def _admit(self, number: int, request: Request) -> None:
        row = heappop(self._free_rows) if self._recycled else number
        held = 0 if self._recycled else self._runner.length(row)
        expected = held + expected_length(len(request.prompt), request.max_new_tokens)
        self._runner.expect(row, expected)
        text = request.earlier, request.prompt
        sampling = self._sampler.start(chain(*text), request.seed, own_stream=self._drafter is not None)
        self._running[number] = _Running(number, row, request.prompt, request.max_new_tokens, sampling)
        if self._drafter is not None:
            self._drafter.start(row, chain(*text), sampling, expected)

    def _round(self, running: list[_Running]) -> Iterable[_Position]:
        runner, parts = self._runner, {request.row: request.pending for request in running}
        prefills = any(request.is_prompt for request in running)
        if self._drafter is not None:
            most = {request.row: 0 if prefills else self._max_draft_length(request) for request in running}
            drafts = self._drafter.propose(most, self._stops, self._lockstep)
            parts = {row: [*own, *drafts[row]] if drafts[row] else own for row, own in parts.items()}
            if any(drafts.values()):
                return self._verify(running, parts)
        return [(running, without_gradients(runner.prefill if prefills else runner.decode, parts))]

    def _max_draft_length(self, request: _Running) -> int:
        room = self._runner.room(request.row)
        return (request.left if room is None else min(request.left, room)) - 1

    def _verify(self, running: list[_Running], parts: dict[int, Sequence[int]]) -> Iterator[_Position]:
        """Yield the logits a position at a time, and commit its tokens only then, as a plain run would."""
        logits = without_gradients(self._runner.verify, parts)
        firsts = dict(zip(parts, accumulate(map(len, parts.values()), initial=0), strict=False))
        for depth in count():
            places = {request.row: firsts[request.row] + depth for request in running}
            self._runner.accept(places)
            yield running, logits[list(places.values())]
            accepted = [
                request
                for request in running
                if request.number in self._running
                and request.pending == parts[request.row][depth + 1 : depth + 2]
            ]
            some_rejected = len(accepted) < len(running)
            if not accepted or (self._lockstep and (some_rejected or self._runner.was_changed())):
                return
            running = accepted

    def _choose(self, running: list[_Running], logits: Tensor) -> list[int]:
        chosen = self._sampler.choose(logits, [request.sampling for request in running])
        tokens = agree_on(chosen, self._runner.model).tolist()
        if NO_TOKEN in tokens:
            raise _overflow(logits.dtype)
        if self._drafter is not None:
            self._drafter.take({request.row: token for request, token in zip(running, tokens, strict=True)})
        return tokens

    def _advance(self, request: _Running, token: int) -> Step:
        request.pending, request.left, request.is_prompt = [token], request.left - 1, False
        request.sampling.seen.add(token)
        if token not in self._stops and request.left > 0:
            return Step(request.number, token, None)
        self.finish(request.number)
        return Step(request.number, token, "stop" if token in self._stops else "length")


def _overflow(dtype: torch.dtype) -> FloatingPointError:
    advice = "a weight may be damaged, or a float16 cache have overflowed"
    if dtype == torch.float16:
        advice = "try a dtype of bfloat16 or float32"
    return FloatingPointError(f"the logits are not finite in {dtype}; {advice}")
