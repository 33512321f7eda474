"""Loads the checkpoint's tokenizer, and encodes prompts within the model's context."""

import argparse
import functools
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from transformers import AutoTokenizer

from models.cli.chat_template import ChatTemplate
from models.cli.chunked_encode import encode_raw
from models.cli.messages import Message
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
        vocab_size: int,
        stop_tokens: Collection[int],
        note: Callable[[str], None],
    ) -> None:
        self._tokenizer, self._context, self._note = tokenizer, context, note
        self._vocab_size = vocab_size
        self._has_unknown_tokens = len(tokenizer) > vocab_size
        self._opening = [] if arguments.system is None else [Message("system", arguments.system)]
        self._stops = {*stop_tokens, *arguments.stop}
        self._tried: set[bool] = set()  # the template, with and without a system message
        self._template = None
        if not arguments.raw:
            self._template = ChatTemplate(tokenizer, arguments.chat_template_kwargs or {})
            self._note_flaws(self._template, has_system=bool(self._opening))

    def encode(self, prompt: Prompt) -> "array[int]":
        """Refuse a prompt as soon as it leaves the model's context no room for an answer."""
        pieces: Iterator[Sequence[int]]
        if self._template is None:
            pieces = encode_raw(self._tokenizer.backend_tokenizer, prompt.text)
        else:
            pieces = self._through(self._template, prompt)
        tokens = array("i")  # a tenth of the size of a list
        for piece in pieces:
            tokens.extend(piece)
            if self._context is not None and len(tokens) > self._context:
                raise PromptTooLong(
                    f"{prompt.origin} has {'over ' * any(pieces)}{len(tokens):,} tokens, past the model's "
                    f"context of {self._context:,}; stretch the context with --rope-scaling, "
                    "or slide over the text with a --window that fits it"
                )
        if not tokens:
            raise ValueError(f"{prompt.origin} comes to no tokens")
        if (last := max(tokens)) >= self._vocab_size:
            raise ValueError(
                f"{prompt.origin} has the token {self._tokenizer.convert_ids_to_tokens(last)!r}, number "
                f"{last:,}, but the model has only {self._vocab_size:,}; it was not resized for its tokenizer"
            )
        if self._template is None and list(tokens[:2]) == [self._tokenizer.bos_token_id] * 2:
            self._note(f"a prompt starts with {self._tokenizer.bos_token} twice: the tokenizer adds one")
        return tokens

    def _through(self, template: ChatTemplate, prompt: Prompt) -> Iterator[Sequence[int]]:
        """A conversation's own system message takes the place of `--system`."""
        messages = prompt.messages()
        has_system = messages[0].role == "system"
        try:
            pieces = template.encode(messages if has_system else [*self._opening, *messages])
        except ValueError as error:
            raise ValueError(f"{prompt.origin}: {error}") from error
        if has_system:
            self._note_flaws(template, has_system)
        if any(template.spelt_in(each.content) for each in messages if each.role != "assistant"):
            self._note("a prompt spells a control token, which stays text; --raw reads it as the token")
        for key in prompt.unread_keys:
            self._note(f"--messages does not read the key {key!r:.60}")
        return pieces

    def _note_flaws(self, template: ChatTemplate, has_system: bool) -> None:
        if has_system not in self._tried:
            self._tried.add(has_system)
            for warning in template.warnings(has_system, self._stops):
                self._note(warning)

    def check(self, prompt: Prompt) -> None:
        """Refuse what `encode` would, but pass over a single turn that cannot be at fault."""
        context = self._context
        may_be_long = context is not None and self._frame + 2 * len(prompt.text.encode()) > context
        if prompt.history or may_be_long or self._has_unknown_tokens:
            self.encode(prompt)

    @functools.cached_property
    def _frame(self) -> int:
        return len(self.encode(Prompt("a")))
