"""Loads the checkpoint's tokenizer, and encodes prompts within the model's context."""

import argparse
import functools
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from transformers import AutoTokenizer

from models.cli.chat_template import ChatTemplate, Message
from models.cli.chunked_encode import encode_raw
from models.cli.prompts import Prompt
from models.loading.source import Source

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class PromptTooLong(ValueError):
    """Says that a prompt is past the model's context. A chat outlives this error, and no other."""


def load_tokenizer(sources: Sequence[Source]) -> Any:
    """Load the tokenizer of the first source that has one, such as an adapter, or else that of the last."""
    source = next((each for each in sources[:-1] if _has_tokenizer(each)), sources[-1])
    try:
        # It reads the config itself: the class depends on the model_type and the name, and ours differ.
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source.location, revision=source.revision, trust_remote_code=False
        )
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"cannot load the tokenizer of {source.name}: {error}") from error
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):
        raise ValueError(f"{source.name} has no tokenizer files")
    # A tokenizer that was saved after training keeps that run's settings.
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = False
    return tokenizer


def _has_tokenizer(source: Source) -> bool:
    folder = source.fetch(_TOKENIZER_FILES)
    return any((folder / file).is_file() for file in _TOKENIZER_FILES)


class Encoder:
    def __init__(
        self,
        arguments: argparse.Namespace,
        tokenizer: Any,
        context: int | None,
        stop_tokens: Collection[int],
        note: Callable[[str], None],
    ) -> None:
        self._tokenizer, self._context, self._note = tokenizer, context, note
        self._opening = [] if arguments.system is None else [Message("system", arguments.system)]
        self._template = None
        if not arguments.raw:
            self._template = ChatTemplate(tokenizer, arguments.chat_template_kwargs or {})
            for warning in self._template.warnings(
                arguments.system is not None, {*stop_tokens, *arguments.stop}
            ):
                note(warning)

    def encode(self, prompt: Prompt, history: Sequence[Message] = ()) -> "array[int]":
        """Refuse a prompt as soon as it leaves the model's context no room for an answer."""
        pieces: Iterator[Sequence[int]]
        if self._template is None:
            pieces = encode_raw(self._tokenizer.backend_tokenizer, prompt.text)
        else:
            pieces = self._template.encode([*self._opening, *history, Message("user", prompt.text)])
        tokens = array("i")  # a tenth of the size of a list
        for piece in pieces:
            tokens.extend(piece)
            if self._context is not None and len(tokens) > self._context:
                raise PromptTooLong(
                    f"{prompt.origin} has {'over ' * any(pieces)}{len(tokens):,} tokens, past the model's "
                    f"context of {self._context:,}; stretch the context with --rope-scaling, "
                    "or slide over the text with a --window that fits it"
                )
        if self._template is None:
            if list(tokens[:2]) == [self._tokenizer.bos_token_id] * 2:
                self._note(f"a prompt starts with {self._tokenizer.bos_token} twice: the tokenizer adds one")
        elif self._template.spelt_in(prompt.text):
            self._note("a prompt spells a control token, which stays text; --raw reads it as the token")
        return tokens

    def check_length(self, prompt: Prompt) -> None:
        """Refuse what `encode` would, but pass over a prompt that has too few bytes to be too long."""
        if self._context is not None and self._frame + 2 * len(prompt.text.encode()) > self._context:
            self.encode(prompt)

    @functools.cached_property
    def _frame(self) -> int:
        return len(self.encode(Prompt("a")))
