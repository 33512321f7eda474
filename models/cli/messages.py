"""Parses a conversation in the usual JSON form. Nothing here imports torch."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

_FORM = '{"messages": [{"role": "user", "content": "Hello"}]}'
_ROLES = ("system", "user", "assistant")
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")


class Message(NamedTuple):
    role: str
    content: str
    written: Collection[int] = ()  # by the model; control tokens among them stay tokens


def is_conversation(line: str) -> bool:
    """Say whether a line is meant for `parse_conversation`, whether or not its messages are right."""
    try:
        return '"messages"' in line and isinstance(json.loads(line)["messages"], list)
    except (ValueError, RecursionError, TypeError, KeyError):
        return False


def parse_conversation(line: str, origin: str) -> tuple[list[Message], list[str]]:
    """Return the messages, of which the last is the user's, and the keys that were left unread."""
    expected = f"expected one conversation on each line, such as {_FORM}"
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:  # whose own line number is always 1
        raise ValueError(f"{origin} is not JSON ({error.msg}: column {error.colno}); {expected}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{origin} cannot be read as JSON: {error}") from error
    if not (isinstance(record, dict) and isinstance(turns := record.get("messages"), list) and turns):
        raise ValueError(f'{origin} has no list of "messages", but {_quoted(record)}; {expected}')
    unread, messages = _other_keys(record, ("messages",), origin), []
    for number, turn in enumerate(turns, 1):
        where = f"message {number} in {origin}"
        if not isinstance(turn, dict) or turn.get("role") not in _ROLES:
            raise ValueError(f'{where} must have the "role" system, user or assistant, got {_quoted(turn)}')
        unread += _other_keys(turn, ("role", "content"), where)
        messages.append(Message(turn["role"], _text_of(turn.get("content"), where)))
    if messages[-1].role != "user":
        raise ValueError(
            f"{origin} ends with the {messages[-1].role}'s message; expected the user's last, to be answered"
        )
    if not messages[-1].content.strip():
        raise ValueError(f"the last message in {origin} is blank")
    return messages, unread


def _other_keys(record: dict[str, Any], read: Collection[str], where: str) -> list[str]:
    """An empty value does not count, since a table's export gives every record every key."""
    others = [key for key, value in record.items() if key not in read and value not in (None, "", [], {})]
    for key in others:
        if key in _TOOL_KEYS:
            raise ValueError(f'{where} has "{key}", but only turns of plain text are supported')
    return others


def _text_of(content: Any, where: str) -> str:
    """Accept a string, or a list of text parts. Those are joined by line ends, as vLLM joins them."""
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise ValueError(f'{where} must have text as its "content", got {_quoted(part)}')
    try:
        return "\n".join(texts).encode().decode()
    except UnicodeEncodeError as error:
        half = json.dumps(error.object[error.start])
        raise ValueError(f"{where} has {half}, which is only half of a character") from error


def _quoted(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:60] + "..."
