"""Reads the prompts from the flags, a file or standard input."""

import argparse
import os
import sys


def decode_text(data: bytes, origin: str) -> str:
    """UTF-8 with or without a BOM, with any line ends."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{origin} is not UTF-8 text: {error.reason} at byte {error.start}") from error
    if "\0" in text:
        raise ValueError(f"{origin} is not UTF-8 text: it has NUL bytes, as UTF-16 does")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_prompts(arguments: argparse.Namespace) -> list[str]:
    if arguments.prompt:
        return arguments.prompt
    if arguments.prompt_file:
        origin = str(arguments.prompt_file)
        prompts = decode_text(arguments.prompt_file.read_bytes(), origin).split("\n")
    elif sys.stdin is None or sys.stdin.isatty() or int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("no prompt: give --prompt, --prompt-file or --chat, or pipe one to a single process")
    else:
        origin = "standard input"
        prompts = [decode_text(sys.stdin.buffer.read(), origin).removesuffix("\n")]
    prompts = [prompt for prompt in prompts if prompt.strip()]
    if not prompts:
        raise ValueError(f"{origin} holds no prompt")
    return prompts
