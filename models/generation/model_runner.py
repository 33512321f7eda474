"""Feeds tokens to some rows of a model's cache, with no padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from layers.cache.lengths import ActiveRows
from layers.cache.manager import Step
from models.cache import DecoderCache
from models.decoder import CausalLM, Planned

PREFILL_CHUNK = 512  # tokens in one step; bounds the activations of long prompts

Forward = Callable[[CausalLM, Tensor, Planned], Tensor]
Parts = Mapping[int, Sequence[int]]  # tokens by row, in the order of the rows


def last_logits(model: CausalLM, tokens: Tensor, cache: DecoderCache | Planned) -> Tensor:
    return model(tokens, attention_mask=None, cache=cache, logits_to_keep=1)[:, 0]


def _all_logits(model: CausalLM, tokens: Tensor, planned: Planned) -> Tensor:
    return model(tokens, attention_mask=None, cache=planned, logits_to_keep=0).flatten(0, 1)


class ModelRunner:
    """A model, and a cache of `rows` rows. `decode` runs the steps that give each row one token."""

    def __init__(self, model: CausalLM, cache: DecoderCache, rows: int, decode: Forward) -> None:
        self.model, self.cache, self._decode = model, cache, decode
        self.expected = [0] * rows  # see `CacheManager.expected`

    def length(self, row: int) -> int:
        """How many tokens a row holds, also before the cache's first step."""
        lengths = self.cache.manager.lengths()
        return lengths[row] if lengths else 0

    def decode(self, parts: Parts) -> Tensor:
        """The logits after one more token each, `[len(parts), vocab]`."""
        return self._step(parts, self._decode, {})

    def read(self, parts: Parts) -> Tensor:
        """The same after any number of tokens each."""
        logits: dict[int, Tensor] = {}
        for chunk, left in _chunks(parts, PREFILL_CHUNK):
            logits.update(zip(chunk, self._step(chunk, last_logits, left), strict=True))
        return torch.stack(list(logits.values()))

    def try_out(self, parts: Parts) -> tuple[Step, Tensor]:
        """A trial, of which the cache has taken nothing yet, and the logits of all tokens, `[T, vocab]`."""
        tokens = self._packed(parts)
        trial = self._plan(parts, tokens).as_trial()
        if not self._is_steady(self._ends(parts, {})):
            trial.following = 0  # each guess gets the angles of the decode step that it stands in for
        logits = self._run(_all_logits, tokens, Planned(trial, self.cache))
        self.cache.manager.reserve(trial)
        return trial, logits

    def _step(self, parts: Parts, forward: Forward, left: Mapping[int, int]) -> Tensor:
        """`left` says, of a row whose prompt goes on in later steps, how many tokens those have."""
        manager, tokens, ends = self.cache.manager, self._packed(parts), self._ends(parts, left)
        manager.expected = self.expected
        # A rule that follows the length must go by each row's own prompt, and by the whole of it.
        alike = not left and len(set(ends)) == 1 and (len(ends) == 1 or not manager.has_mask())
        is_one_call = alike or self._is_steady(ends)
        if forward is last_logits and len(tokens) == len(self.expected) and is_one_call:
            # An ordinary call, which hooks may change as they like.
            return self._run(last_logits, tokens, self.cache)
        step = self._plan(parts, tokens)
        if not is_one_call:
            step.following = _following(parts, left, step)
        logits = self._run(last_logits if manager.grows(step) else forward, tokens, Planned(step, self.cache))
        manager.commit(step)
        return logits

    def _run(self, forward: Callable[..., Tensor], tokens: Tensor, cache: DecoderCache | Planned) -> Tensor:
        try:
            self.cache.in_stream = True
            return forward(self.model, tokens, cache)
        finally:
            self.cache.in_stream = False

    def _ends(self, parts: Parts, left: Mapping[int, int]) -> list[int]:
        return [self.length(row) + len(tokens) + left.get(row, 0) for row, tokens in parts.items()]

    def _is_steady(self, ends: Sequence[int]) -> bool:
        return self.model.model.rotary_emb.scaling.is_steady(max(ends) - 1)

    def _packed(self, parts: Parts) -> Tensor:
        """`[R, S]`, or `[1, T]` if the counts differ."""
        tokens = torch.tensor(list(chain.from_iterable(parts.values())), device=self.model.device)
        return tokens.view(len(parts) if len(set(map(len, parts.values()))) == 1 else 1, -1)

    def _plan(self, parts: Parts, tokens: Tensor) -> Step:
        share = ActiveRows(list(parts), list(map(len, parts.values())))
        return self.cache.manager.plan(tokens, rows=len(self.expected), share=share, positions=True)


def _following(parts: Parts, left: Mapping[int, int], step: Step) -> Tensor | int:
    """See `Step.following`. That of a decode step is a number, so a graph needs no further input."""
    counts = [n + left.get(row, 0) for row, tokens in parts.items() for n in reversed(range(len(tokens)))]
    assert step.positions is not None
    return step.positions.new_tensor(counts).view_as(step.positions) if any(counts) else 0


def _chunks(parts: Parts, size: int) -> Iterator[tuple[Parts, dict[int, int]]]:
    """Each chunk comes with the number of tokens that are left of a row that it cuts short."""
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
