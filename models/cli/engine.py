"""The loaded model and tokenizer, and the answering of one batch of prompts."""

import argparse
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

import models
from models.adapter import find_adapter
from models.cache import DecoderCache
from models.cli.encoder import Encoder, load_tokenizer
from models.cli.output import notes, progress
from models.cli.sampling import sampling_settings
from models.cli.text import TextStream
from models.config import read_generation_config
from models.generation import PREFILL_CHUNK
from models.source import Source

_LONG_PROMPT = 64 * PREFILL_CHUNK


@dataclass
class Answer:
    prompt_tokens: int
    new_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "interrupted"
    prefill_seconds: float = 0.0  # until the first new token
    decode_seconds: float = 0.0  # from then until the last

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def rates(answers: list[Answer]) -> str:
    """For the answers of one batch."""
    read, written = sum(a.prompt_tokens for a in answers), sum(a.new_tokens for a in answers)
    prefill, decode = max(a.prefill_seconds for a in answers), max(a.decode_seconds for a in answers)
    decoding = f" at {(written - len(answers)) / decode:.1f} tokens/s" if written > len(answers) else ""
    return f"{read} prompt tokens at {read / prefill:.1f} tokens/s, {written} new tokens{decoding}"


class Engine:
    def __init__(self, arguments: argparse.Namespace, mesh: DeviceMesh | None) -> None:
        self.arguments = arguments
        self.model = models.load(
            arguments.model,
            dtype=arguments.dtype and getattr(torch, arguments.dtype),
            device=arguments.device,
            backend=arguments.backend,
            rotary=arguments.rotary,
            rope_scaling=arguments.rope_scaling,
            window=arguments.window,
            keep_first=arguments.keep_first,
            revision=arguments.revision,
            device_mesh=mesh,
            cache_dtype=arguments.cache_dtype and getattr(torch, arguments.cache_dtype),
        )
        self.source = Source(arguments.model, arguments.revision)
        self.adapter = find_adapter(self.source)
        base = self.source if self.adapter is None else self.adapter.base
        self.tokenizer = load_tokenizer(self.source, base, self.model.config)
        self.stop_tokens = {*self.model.stop_token_ids, self.tokenizer.eos_token_id} - {None}
        context = self.model.model.rotary_emb.scaling.context_length
        endless = arguments.window and arguments.window + arguments.keep_first <= context
        self.context = None if endless else context
        self.note = notes()
        self.encoder = Encoder(arguments, self.tokenizer, self.context, self.stop_tokens, self.note)
        stored = read_generation_config(self.source, base) if arguments.sample else {}
        self.sampling = sampling_settings(arguments, stored, self.note)

    def budget(self, prompt_tokens: int) -> int:
        """How many tokens an answer may have before it would outrun the context."""
        wanted = self.arguments.max_new_tokens
        return wanted if self.context is None else min(wanted, self.context - prompt_tokens + 1)

    def note_if_cut(self, answer: Answer) -> None:
        if answer.finish_reason == "length" and answer.new_tokens == self.arguments.max_new_tokens:
            self.note(f"an answer was cut at --max-new-tokens {answer.new_tokens}")
        elif answer.finish_reason == "length":
            self.note("an answer was cut at the end of the model's context; see --rope-scaling and --window")

    def answer(
        self,
        prompts: Sequence[Sequence[int]],
        show: Callable[[str], None],
        cache: DecoderCache | None = None,
        interrupted: Callable[[], bool] = lambda: False,
        keep: bool = True,
    ) -> list[Answer]:
        """`show` gets the first row's text as it arrives. `interrupted` is asked after every step.

        It ends the answers early, or, during the prefill, raises KeyboardInterrupt between two chunks.
        Without `keep` the answers hold no tokens and no text, so an endless one takes no memory.
        """
        arguments, cached = self.arguments, 0 if cache is None else cache.length
        answers = [Answer(len(prompt)) for prompt in prompts]
        streams = [TextStream(self.tokenizer, arguments.stop, p if arguments.raw else ()) for p in prompts]
        budgets = [self.budget(cached + len(prompt)) for prompt in prompts]
        start = time.perf_counter()
        with self._watching_prefill(max(map(len, prompts)), interrupted):
            rows, cache = self._read_ahead(prompts, cache)
            steps = models.stream(
                self.model,
                rows,
                max_new_tokens=max(budgets),
                stop_token_ids=self.stop_tokens,
                cache=cache,
                compile=arguments.compile,
                **self.sampling,
            )
            first = next(steps)
        prefilled = time.perf_counter()
        for row, token, finish_reason in itertools.chain([first], steps):
            answer, stream = answers[row], streams[row]
            if answer.finish_reason is not None:
                continue
            answer.new_tokens += 1
            piece = "" if finish_reason == "stop" else stream.feed(token)
            finish_reason = finish_reason or ("length" if answer.new_tokens == budgets[row] else None)
            if finish_reason or interrupted() or stream.stopped:
                piece += stream.finish()
                answer.finish_reason = "stop" if stream.stopped else finish_reason or "interrupted"
                answer.prefill_seconds = prefilled - start
                answer.decode_seconds = time.perf_counter() - prefilled
            if keep:
                answer.tokens.append(token)
                answer.pieces.append(piece)
            if row == 0:
                show(piece)
            if all(answer.finish_reason for answer in answers):
                break
        return answers

    def _read_ahead(
        self, prompts: Sequence[Sequence[int]], cache: DecoderCache | None
    ) -> tuple[list[list[int]], DecoderCache | None]:
        """Runs all but the end of one long prompt, since `stream` takes lists, of 70 bytes a token in all."""
        head = (len(prompts[0]) - 1) // _LONG_PROMPT * _LONG_PROMPT
        steady = self.model.model.rotary_emb.scaling.is_steady(
            (cache.length if cache else 0) + len(prompts[0])
        )
        needs_whole = self.sampling.get("repetition_penalty", 1) != 1 or self.arguments.compile or not steady
        if head == 0 or len(prompts) > 1 or self.context is not None or needs_whole:
            return [list(prompt) for prompt in prompts], cache
        cache = self.model.new_cache() if cache is None else cache
        for start in range(0, head, _LONG_PROMPT):
            part = list(prompts[0][start : start + _LONG_PROMPT])
            models.generate(self.model, [part], max_new_tokens=1, cache=cache)  # which caches no new token
        return [list(prompts[0][head:])], cache

    @contextlib.contextmanager
    def _watching_prefill(self, tokens: int, interrupted: Callable[[], bool]) -> Iterator[None]:
        with progress(tokens, "token", wanted=tokens > PREFILL_CHUNK) as bar:

            def advance(model: object, inputs: Any, logits: object) -> None:
                bar.update(inputs[0].shape[1])
                if interrupted():
                    raise KeyboardInterrupt

            with self.model.register_forward_hook(advance):
                yield
