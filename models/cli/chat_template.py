"""Encodes conversations through the chat template, and keeps what users typed as text."""

import contextlib
import functools
import inspect
import json
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from tokenizers import AddedToken, Tokenizer

from models.cli.chunked_encode import Reencoder, encode_pieces
from models.cli.messages import Message
from models.cli.prompts import MOST_CHARACTERS, read_whole

# Matches tokens such as <|user|>, which templates may piece together.
_BARRED = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].+>")


def read_template(path: Path) -> str:
    source = read_whole(path, MOST_CHARACTERS, "template")
    with contextlib.suppress(json.JSONDecodeError):
        json.loads(source)  # such as tokenizer_config.json, which would render as garbage
        raise ValueError(f"{path} is JSON; --chat-template takes a file with the Jinja text alone")
    return source + "\n"  # Jinja drops one last line end itself


class ChatTemplate:
    def __init__(self, tokenizer: Any, variables: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "this model has no chat template; give one with --chat-template, "
                "or use --raw to continue plain text"
            )
        own = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages", "conversations"}
        if taken := (own - {"tools", "documents"}) & variables.keys():
            raise ValueError(f"--chat-template-kwargs cannot set {min(taken)}, which the command decides")
        self._tokenizer, self._variables = tokenizer, variables
        self._source: str = tokenizer.get_chat_template(tools=variables.get("tools"))
        self._marker = uuid.uuid4().hex
        self._controls = self._find_controls()
        self._spelt = _any_of(self._controls)
        self._conversation: Reencoder | None = None

    def _find_controls(self) -> dict[str, int]:
        """Find the added tokens that give a conversation its structure. Not all are marked as special."""
        frames = [self._source]
        for roles in (("system", "user"), ("user", "assistant", "user")):
            with contextlib.suppress(ValueError):
                frames.append(self._render([Message(role, self._marker) for role in roles]))
        frame = "\n".join(frames)

        def controls(token: Any) -> bool:
            text = token.content.strip()
            markup = len(text) > 1 and not text.isalnum()  # rather than white space or an added word
            return bool(token.special or _BARRED.fullmatch(text) or (markup and text in frame))

        added = self._tokenizer.added_tokens_decoder
        return {token.content: number for number, token in added.items() if controls(token)}

    def spelt_in(self, text: str) -> str | None:
        """Return the first control token that `text` spells."""
        found = self._spelt.search(text)
        return found[0] if found else None

    def encode(self, messages: Sequence[Message]) -> Iterator[Sequence[int]]:
        """Yield the tokens in pieces. A message that spells a control token gets its letters instead."""
        rendered = self._render([self._hide(message) for message in messages])
        tokenizer, real = self._tokenizer.backend_tokenizer, dict[int, int]()
        if self._marker in rendered:
            # The real control tokens go by aliases, for a tokenizer that takes their own names as text.
            tokenizer, real = self._aliased
            rendered = re.sub(
                f"({self._marker}__)?({self._spelt.pattern})",
                lambda found: found[2] if found[1] else self._alias(found[2]),
                rendered,
            )
            names = {"": "", **{str(number): name for name, number in self._controls.items()}}
            rendered = re.sub(rf"{self._marker}_(\d*)_", lambda found: names[found[1]], rendered)
        if all(message.role != "assistant" for message in messages):  # it may be huge, and have no next turn
            return ([real.get(token, token) for token in own] for own in encode_pieces(tokenizer, rendered))
        if self._conversation is None or self._conversation.tokenizer is not tokenizer:
            self._conversation = Reencoder(tokenizer, real)
        return self._conversation.encode(rendered)

    def warnings(self, has_system: bool, stops: Collection[int | str]) -> Iterator[str]:
        """Yield what is wrong with the rendered prompts, short of an error. `stops` end an answer."""
        roles = ("system", "user") if has_system else ("user",)
        rendered = self._render([Message(role, role + self._marker) for role in roles])
        for role in roles:
            if role + self._marker not in rendered:
                yield f"the chat template leaves out the {role} message, so that has no effect"
        start, end = self._tokenizer.bos_token, self._tokenizer.eos_token
        if start and rendered.startswith(start * 2):
            yield f"the chat template writes {start} twice"
        if end and rendered.rstrip().endswith(end):
            yield f"the chat template ends with {end}, and opens no turn for the answer"
        closing = self._end_of_turn()
        if closing is not None and closing not in stops and self._controls[closing] not in stops:
            yield f"the chat template ends turns with {closing}, not an end token; try --stop '{closing}'"
        for name, value in self._variables.items():
            if not re.search(rf"\b{re.escape(name)}\b", self._source):
                yield f"the chat template does not use {name}, so it has no effect"
            elif isinstance(value, str) and value.lower() in ("false", "true"):
                yield f"{name} is the string {value!r}; write {value.lower()} without quotes for a switch"

    def _end_of_turn(self) -> str | None:
        with contextlib.suppress(ValueError):
            turns = [Message("user", "a"), Message("assistant", self._marker), Message("user", "a")]
            found = self._spelt.match(self._render(turns).partition(self._marker)[2].lstrip())
            return found[0] if found else None
        return None

    def _render(self, messages: Sequence[Message]) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False, **self._variables
            )
        except MemoryError:
            raise
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template is not Jinja: {error}") from error
        except Exception as error:  # a template may raise whatever it likes
            raise ValueError(f"the chat template refused the conversation: {error}") from error

    def _hide(self, message: Message) -> Message:
        """Mark the control tokens that a message only spells, so that `encode` can tell them apart."""

        def hide(found: re.Match[str]) -> str:
            number = self._controls[found[0]]
            if number in message.written:
                return found[0]
            # In an answer the name stays in sight, since a template drops reasoning by finding its end tag.
            return (
                f"{self._marker}__{found[0]}" if message.role == "assistant" else f"{self._marker}_{number}_"
            )

        if not self._spelt.search(message.content):  # a long chat asks for every message at every turn
            return message
        return message._replace(content=self._spelt.sub(hide, message.content))

    def _alias(self, name: str) -> str:
        return f"{self._marker}x{self._controls[name]}x"

    @functools.cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """Copy the tokenizer so that it knows control tokens only by aliases, and map those to tokens."""
        tokenizer = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        added = tokenizer.get_added_tokens_decoder()
        aliases = {self._alias(name): added[number] for name, number in self._controls.items()}
        tokenizer.add_special_tokens([AddedToken(name, special=True) for name in self._controls])
        tokenizer.add_tokens(
            [
                AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
                for alias, token in aliases.items()
            ]
        )
        tokenizer.encode_special_tokens = True  # as text, that is
        numbers = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {numbers[self._alias(name)]: number for name, number in self._controls.items()}


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")
