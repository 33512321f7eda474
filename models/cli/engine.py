"""The loaded model and tokenizer, and the answering of one batch of prompts."""

import argparse
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoTokenizer

import models
from models.cache import DecoderCache
from models.cli.output import progress
from models.cli.text import Message, TextStream, encode_chat
from models.generation import PREFILL_CHUNK


class PromptTooLong(ValueError):
    """A chat outlives this error, and no other."""


@dataclass
class Answer:
    prompt_tokens: int
    new_tokens: int = 0
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None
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
        )
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(
                arguments.model,
                revision=arguments.revision,
                config=self.model.config,
                trust_remote_code=False,
            )
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ValueError(f"cannot load the tokenizer of {arguments.model}: {error}") from error
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):
            raise ValueError(f"{arguments.model} has no tokenizer files")
        self.stop_tokens = {*self.model.stop_token_ids, self.tokenizer.eos_token_id} - {None}
        context = self.model.model.rotary_emb.scaling.context_length
        endless = arguments.window and arguments.window + arguments.keep_first <= context
        self.context = None if endless else context

    def opening(self) -> list[Message]:
        return [] if self.arguments.system is None else [{"role": "system", "content": self.arguments.system}]

    def encode(self, prompt: str, history: list[Message] | None = None) -> list[int]:
        """Refuses a prompt that leaves the model's context no room for an answer."""
        if self.arguments.raw:
            tokens = self.tokenizer.encode(prompt)
        else:
            tokens = encode_chat(
                self.tokenizer, [*(history or self.opening()), {"role": "user", "content": prompt}]
            )
        if self.context is not None and len(tokens) > self.context:
            raise PromptTooLong(
                f"the prompt has {len(tokens):,} tokens, past the model's context of {self.context:,}; "
                "stretch the context with --rope-scaling, or slide over the text with a --window that fits it"
            )
        return tokens

    def budget(self, prompt_tokens: int) -> int:
        """How many tokens an answer may have before it would outrun the context."""
        wanted = self.arguments.max_new_tokens
        return wanted if self.context is None else min(wanted, self.context - prompt_tokens + 1)

    def answer(
        self,
        prompts: list[list[int]],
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
        steps = models.stream(
            self.model,
            prompts,
            max_new_tokens=max(budgets),
            temperature=arguments.temperature,
            top_k=arguments.top_k,
            top_p=arguments.top_p,
            repetition_penalty=arguments.repetition_penalty,
            seed=arguments.seed,
            stop_token_ids=self.stop_tokens,
            cache=cache,
            compile=arguments.compile,
        )
        start = time.perf_counter()
        with self._watching_prefill(max(map(len, prompts)), interrupted):
            first = next(steps)
        prefilled = time.perf_counter()
        for row, token, finish_reason in itertools.chain([first], steps):
            answer, stream = answers[row], streams[row]
            if answer.finish_reason is not None:
                continue
            answer.new_tokens += 1
            piece = "" if finish_reason == "stop" else stream.feed(token)
            spent = answer.new_tokens == budgets[row] or interrupted()
            if finish_reason or spent or stream.stopped:
                piece += stream.finish()
                answer.finish_reason = "stop" if stream.stopped else finish_reason or "length"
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

    @contextlib.contextmanager
    def _watching_prefill(self, tokens: int, interrupted: Callable[[], bool]) -> Iterator[None]:
        with progress(tokens, "token", wanted=tokens > PREFILL_CHUNK) as bar:

            def advance(model: object, inputs: Any, logits: object) -> None:
                bar.update(inputs[0].shape[1])
                if interrupted():
                    raise KeyboardInterrupt

            with self.model.register_forward_hook(advance):
                yield
