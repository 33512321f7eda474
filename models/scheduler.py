"""Runs many prompts through the rows of one cache, with no padding."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from layers.cache import ledger
from layers.tracing import without_gradients
from models.cache import DecoderCache
from models.decoder import CausalLM, Planned
from models.parallel import agree_on
from models.sampling import NO_TOKEN, History, Sampler

PREFILL_CHUNK = 512  # tokens in one step; bounds the activations of long prompts
_RESERVED_TOKENS = 1024  # of an answer, which may well end long before max_new_tokens

Forward = Callable[[CausalLM, Tensor, Planned], Tensor]


class Step(NamedTuple):
    """One new token of one row. A row's last step has a `finish_reason`, and includes the stop token."""

    row: int
    token: int
    finish_reason: Literal["stop", "length"] | None


class Request(NamedTuple):
    prompt: Sequence[int]
    max_new_tokens: int
    earlier: Sequence[int] = ()  # tokens that are cached already, and that a repetition penalty counts too


@dataclass
class _Running:
    number: int  # of its request
    row: int  # of the cache
    pending: Sequence[int]  # tokens that the cache lacks
    left: int
    history: History
    is_prompt: bool = True


def last_logits(model: CausalLM, tokens: Tensor, cache: DecoderCache | Planned) -> Tensor:
    return model(tokens, attention_mask=None, cache=cache, logits_to_keep=1)[:, 0]


class Scheduler:
    """Each round feeds every running request all its pending tokens, and then chooses one more for each.

    The cache has `rows` rows. If it is `recycled`, a finished request's row is emptied for the next.
    Otherwise request i goes on from row i. At most `batch_size` run at once.
    """

    def __init__(
        self, model: CausalLM, cache: DecoderCache, sampler: Sampler, stops: Collection[int], *,
        rows: int, batch_size: int, recycled: bool, decode: Forward = last_logits,
    ) -> None:  # fmt: skip
        self._model, self._cache, self._sampler, self._stops = model, cache, sampler, stops
        self._batch_size, self._recycled, self._decode = batch_size, recycled, decode
        self._running: dict[int, _Running] = {}  # by request number
        self._expected = [0] * rows

    def finish(self, number: int) -> None:
        """Ends a request, also from outside and between two of its steps."""
        if (request := self._running.pop(number, None)) is not None and self._recycled:
            self._cache.ledger.release(request.row)

    def steps(self, requests: Iterable[Request]) -> Iterator[Step]:
        """Takes each request only when there is a row for it. `Step.row` counts the requests."""
        waiting, previous = enumerate(requests), None
        while True:
            for number, new in islice(waiting, self._batch_size - len(self._running)):
                self._admit(number, new)
            if not self._running:
                return
            if not self._recycled and previous != (previous := list(self._running)):
                self._cache.ledger.mark()
            running = sorted(self._running.values(), key=lambda request: request.row)
            logits = without_gradients(self._feed, running)
            tokens = agree_on(
                self._sampler.choose(logits, [r.history for r in running]), self._model
            ).tolist()
            if NO_TOKEN in tokens:
                raise _overflow(logits.dtype)
            for request, token in sorted(zip(running, tokens, strict=True), key=lambda pair: pair[0].number):
                if request.number in self._running:
                    yield self._advance(request, token)

    def _lengths(self) -> Sequence[int]:
        """Of each row, also before the cache's first step."""
        return self._cache.ledger.lengths() or [0] * len(self._expected)

    def _admit(self, number: int, request: Request) -> None:
        row = number
        if self._recycled:
            row = min(set(range(len(self._expected))) - {other.row for other in self._running.values()})
        held = self._lengths()[row]
        self._expected[row] = held + len(request.prompt) + min(request.max_new_tokens, _RESERVED_TOKENS)
        history = self._sampler.start(chain(request.earlier, request.prompt))
        self._running[number] = _Running(number, row, request.prompt, request.max_new_tokens, history)

    def _advance(self, request: _Running, token: int) -> Step:
        request.pending, request.left, request.is_prompt = [token], request.left - 1, False
        request.history.seen.add(token)
        if token not in self._stops and request.left > 0:
            return Step(request.number, token, None)
        self.finish(request.number)
        return Step(request.number, token, "stop" if token in self._stops else "length")

    def _feed(self, running: list[_Running]) -> Tensor:
        """The logits after each one's pending tokens, `[len(running), vocab]`."""
        if not any(request.is_prompt for request in running):
            return self._step({request.row: request.pending for request in running}, self._decode)
        lengths = self._lengths()
        highest = max(lengths[request.row] + len(request.pending) for request in running) - 1
        # A rule that follows the length has to see the whole prompt at once.
        steady = self._model.model.rotary_emb.scaling.is_steady(highest)
        size = PREFILL_CHUNK if steady else sum(len(request.pending) for request in running)
        logits: dict[int, Tensor] = {}
        for chunk in _chunks(running, size):
            logits.update(zip(chunk, self._step(chunk, last_logits), strict=True))
        return torch.stack(list(logits.values()))

    def _step(self, parts: dict[int, Sequence[int]], forward: Forward) -> Tensor:
        """Feeds some tokens to each of some rows."""
        share, cache = ledger.Share(list(parts), list(map(len, parts.values()))), self._cache
        tokens = torch.tensor(list(chain.from_iterable(parts.values())), device=self._model.device)
        tokens = tokens.view(len(parts) if len(set(share.counts)) == 1 else 1, -1)
        rows = cache.ledger.expected = self._expected
        if forward is last_logits and len(tokens) == len(rows):
            # An ordinary call, which hooks may change as they like.
            return last_logits(self._model, tokens, cache)
        step = cache.ledger.plan(tokens, rows=len(rows), share=share, positions=True)
        logits = forward(self._model, tokens, Planned(step, cache))
        cache.ledger.commit(step)
        return logits


def _overflow(dtype: torch.dtype) -> FloatingPointError:
    advice = "a weight may be damaged, or a float16 cache have overflowed"
    if dtype == torch.float16:
        advice = "try a dtype of bfloat16 or float32"
    return FloatingPointError(f"the logits are not finite in {dtype}; {advice}")


def _chunks(running: list[_Running], size: int) -> Iterator[dict[int, Sequence[int]]]:
    """All pending tokens by row, `size` at a time."""
    chunk, room = {}, size
    for request in running:
        done = 0
        while done < len(request.pending):
            chunk[request.row] = part = request.pending[done : done + room]
            done, room = done + len(part), room - len(part)
            if room == 0:
                yield chunk
                chunk, room = {}, size
    if chunk:
        yield chunk
