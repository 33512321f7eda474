"""Feeds tokens to some rows of a model's cache, with no padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from layers.cache.ledger import Share, Step
from models.cache import DecoderCache
from models.decoder import CausalLM, Planned

PREFILL_CHUNK = 512  # tokens in one step; bounds the activations of long prompts

Forward = Callable[[CausalLM, Tensor, Planned], Tensor]
Parts = Mapping[int, Sequence[int]]  # tokens by row, in the order of the rows


def last_logits(model: CausalLM, tokens: Tensor, cache: DecoderCache | Planned) -> Tensor:
    return model(tokens, attention_mask=None, cache=cache, logits_to_keep=1)[:, 0]


class Feeder:
    """A model, and a cache of `rows` rows. `decode` runs the steps that give each row one token."""

    def __init__(self, model: CausalLM, cache: DecoderCache, rows: int, decode: Forward) -> None:
        self.model, self.cache, self._decode = model, cache, decode
        self.expected = [0] * rows  # see `Ledger.expected`

    def lengths(self) -> Sequence[int]:
        """Of each row, also before the cache's first step."""
        return self.cache.ledger.lengths() or [0] * len(self.expected)

    def decode(self, parts: Parts) -> Tensor:
        """The logits after one more token each, `[len(parts), vocab]`."""
        return self._step(parts, self._decode)

    def read(self, parts: Parts) -> Tensor:
        """The same after any number of tokens each."""
        lengths = self.lengths()
        highest = max(lengths[row] + len(tokens) for row, tokens in parts.items()) - 1
        # A rule that follows the length has to see the whole prompt at once.
        steady = self.model.model.rotary_emb.scaling.is_steady(highest)
        logits: dict[int, Tensor] = {}
        for chunk in _chunks(parts, PREFILL_CHUNK) if steady else [parts]:
            logits.update(zip(chunk, self._step(chunk, last_logits), strict=True))
        return torch.stack(list(logits.values()))

    def try_out(self, parts: Parts) -> tuple[Step, Tensor]:
        """A trial, of which the cache has taken nothing yet, and the logits of all tokens, `[T, vocab]`."""
        tokens = self._packed(parts)
        trial = self._plan(parts, tokens).as_trial()
        logits = self.model(tokens, attention_mask=None, cache=Planned(trial, self.cache), logits_to_keep=0)
        self.cache.ledger.reserve(trial)
        return trial, logits.flatten(0, 1)

    def _step(self, parts: Parts, forward: Forward) -> Tensor:
        tokens, self.cache.ledger.expected = self._packed(parts), self.expected
        if forward is last_logits and len(tokens) == len(self.expected):
            # An ordinary call, which hooks may change as they like.
            return last_logits(self.model, tokens, self.cache)
        step = self._plan(parts, tokens)
        logits = forward(self.model, tokens, Planned(step, self.cache))
        self.cache.ledger.commit(step)
        return logits

    def _packed(self, parts: Parts) -> Tensor:
        """`[R, S]`, or `[1, T]` if the counts differ."""
        tokens = torch.tensor(list(chain.from_iterable(parts.values())), device=self.model.device)
        return tokens.view(len(parts) if len(set(map(len, parts.values()))) == 1 else 1, -1)

    def _plan(self, parts: Parts, tokens: Tensor) -> Step:
        share = Share(list(parts), list(map(len, parts.values())))
        return self.cache.ledger.plan(tokens, rows=len(self.expected), share=share, positions=True)


def _chunks(parts: Parts, size: int) -> Iterator[Parts]:
    chunk, room = {}, size
    for row, tokens in parts.items():
        done = 0
        while done < len(tokens):
            chunk[row] = part = tokens[done : done + room]
            done, room = done + len(part), room - len(part)
            if room == 0:
                yield chunk
                chunk, room = {}, size
    if chunk:
        yield chunk
