"""Runs tokens through some rows of a cache, with no padding. Generation has no other way to the cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from layers._support.transfer import integers_on
from layers.cache.lengths import ActiveRows
from layers.cache.planned_step import PlannedStep
from models.cache import DecoderCache
from models.decoder import CausalLM
from models.generation.compilation import compiled_decode

PREFILL_CHUNK = 512  # tokens in one step; bounds the activations of long prompts

RowTokens = Mapping[int, Sequence[int]]  # in the order of the rows


def _logits(model: CausalLM, tokens: Tensor, cache: DecoderCache | PlannedStep, keep: int = 1) -> Tensor:
    return model(tokens, attention_mask=None, cache=cache, logits_to_keep=keep).flatten(0, 1)


def new_cache(
    model: CausalLM, graph_length: int | None, draft_tokens: int, rollback: int = 0
) -> DecoderCache:
    """Build a cache for generation; see `CacheManager.prepare`."""
    cache = model.new_cache(rollback=rollback)
    cache.manager.prepare(draft_tokens, graph_length)
    return cache


class ModelRunner:
    """Drives a model and a cache of `rows` rows. With `compile`, a decode step is one graph."""

    def __init__(self, model: CausalLM, cache: DecoderCache, rows: int, compile: bool) -> None:
        if compile and not cache.manager.suits_graphs():
            raise ValueError(
                "compile=True needs a cache of fixed size: make it with new_cache(max_length=...)"
            )
        self.model, self.rows, self._cache, self._manager = model, rows, cache, cache.manager
        self._graph = compiled_decode(_logits, model.device) if compile else None
        self._verified: PlannedStep | None = None
        self._version: object = None

    def length(self, row: int) -> int:
        lengths = self._manager.lengths()
        return lengths[row] if lengths else 0

    def room(self, row: int) -> int | None:
        """Count the tokens that a row can still take, or return None if there is no limit."""
        limit = self._manager.limit
        return None if limit is None else limit - self.length(row)

    def rollback(self) -> int | None:
        """Return how far a row can be truncated below its greatest length, or None if there is no limit."""
        return self._manager.rollback if self._manager.has_window else None

    def check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        self._manager.check_step(list(map(len, prompts)))

    def expect(self, row: int, length: int) -> None:
        self._manager.expect(row, length)

    def truncate(self, lengths: Mapping[int, int]) -> None:
        self._manager.truncate(lengths)

    def align_rows(self) -> None:
        self._manager.align_rows()

    def decode(self, parts: RowTokens) -> Tensor:
        """Give each row one more token, and return the logits, `[len(parts), vocab]`."""
        return self._run(parts, {}, self._graph)

    def prefill(self, parts: RowTokens) -> Tensor:
        """Give each row any number of tokens, a chunk at a time, and return the logits after its last."""
        logits: dict[int, Tensor] = {}
        for chunk, left in _chunks(parts, PREFILL_CHUNK):
            logits.update(zip(chunk, self._run(chunk, left, None), strict=True))
        return torch.stack(list(logits.values()))

    def verify(self, parts: RowTokens) -> Tensor:
        """Return the logits after all tokens, `[T, vocab]`. The cache takes none of them until `accept`."""
        tokens = self._packed(parts)
        with self._step(parts, tokens, verifies=True) as step:
            if not self._is_steady(self._ends(parts, {})):
                step.following = 0  # each draft token gets the angles of the decode step that it replaces
            self._verified = step
            return self._cache.run_for_stream(_logits, self.model, tokens, step, 0)

    def accept(self, places: Mapping[int, int]) -> None:
        """Commit one token of each of these rows, given its number among the tokens of `verify`."""
        assert self._verified is not None
        self._version = self._manager.accept(self._verified.plan, places)

    def was_changed(self) -> bool:
        """Say whether the cache's owner has used it since the last `accept`."""
        return not self._manager.is_at(self._version)

    def _run(self, parts: RowTokens, left: Mapping[int, int], graph: Callable[..., Tensor] | None) -> Tensor:
        """Run one step. `left` counts the tokens that each unfinished prompt leaves for later steps."""
        tokens, ends, run = self._packed(parts), self._ends(parts, left), self._cache.run_for_stream
        # A rule that follows the length must go by each row's own prompt, and by the whole of it.
        alike = not left and len(set(ends)) == 1 and (len(ends) == 1 or not self._manager.has_mask())
        is_one_call = alike or self._is_steady(ends)
        if graph is None and len(tokens) == self.rows and is_one_call:
            return run(_logits, self.model, tokens, self._cache)  # which hooks may reshape as they like
        with self._step(parts, tokens, verifies=False) as step:
            if not is_one_call:
                step.following = _following(parts, left, tokens.shape)
            if graph is None or not self._manager.is_routine(step.plan):
                return run(_logits, self.model, tokens, step)
            inputs = step.for_graph(tokens)
            if not tokens.is_cpu:
                self.model.model.prepare_decode(tokens, inputs)
            return run(graph, self.model, tokens, inputs)

    def _step(self, parts: RowTokens, tokens: Tensor, verifies: bool) -> PlannedStep:
        return self._cache.step_rows(
            tokens, ActiveRows(list(parts), list(map(len, parts.values())), self.rows), verifies
        )

    def _ends(self, parts: RowTokens, left: Mapping[int, int]) -> list[int]:
        lengths = self._manager.lengths() or (0,) * self.rows
        return [lengths[row] + len(tokens) + left.get(row, 0) for row, tokens in parts.items()]

    def _is_steady(self, ends: Sequence[int]) -> bool:
        return self.model.model.rotary_emb.scaling.is_steady(max(ends) - 1)

    def _packed(self, parts: RowTokens) -> Tensor:
        """Join the tokens as `[R, S]`, or as `[1, T]` if the counts differ."""
        tokens = integers_on(self.model.device, list(chain.from_iterable(parts.values())))
        return tokens.view(len(parts) if len(set(map(len, parts.values()))) == 1 else 1, -1)


def _following(parts: RowTokens, left: Mapping[int, int], shape: torch.Size) -> Tensor | int:
    """Work out `OpenStep.following`. That of a decode step is a number, so a graph needs no further input."""
    counts = [n + left.get(row, 0) for row, tokens in parts.items() for n in reversed(range(len(tokens)))]
    return torch.tensor(counts, device="cpu").view(shape) if any(counts) else 0


def _chunks(parts: RowTokens, size: int) -> Iterator[tuple[RowTokens, dict[int, int]]]:
    """Yield each chunk with the number of tokens that are left of a row that it cuts short."""
    chunk, room = {}, size
    for row, tokens in parts.items():
        done = 0
        while done < len(tokens):
            chunk[row] = part = tokens[done : done + room]
            done, room = done + len(part), room - len(part)
            if room == 0:
                yield chunk, {row: len(tokens) - done} if done < len(tokens) else {}
                chunk, room = {}, size
    if chunk:
        yield chunk, {}
