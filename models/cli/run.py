"""What the command does once its flags are read."""

import argparse
import io
import itertools
import json
import sys
from collections.abc import Iterator, Sequence

import torch
from transformers.utils import logging

from models.cli import ranks
from models.cli.chat import chat
from models.cli.check import Checker
from models.cli.engine import Answer, Engine, rates
from models.cli.explain import explain
from models.cli.output import Stdout, progress, report
from models.cli.prompts import Prompt, Prompts

_FILE_BATCH_SIZE = 8


def run(arguments: argparse.Namespace, prompts: Prompts) -> int:
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)

    with ranks.joined(arguments.device) as mesh:
        engine = Engine(arguments, mesh)
        longest = _check_ahead(engine, prompts)
        if prompts.leave_stdin_unread():
            engine.note("standard input is not read; --file - puts it before each prompt")
        if arguments.explain:
            report(explain(engine.model, longest + engine.budget(longest)))
        if arguments.chat:
            chat(engine, Stdout(), prompts.documents)
            return 0
        return 0 if _answer_all(engine, prompts) else 1


def _check_ahead(engine: Engine, prompts: Prompts) -> int:
    """Refuses a prompt that is too long before any is answered. For `--explain`, gives the most tokens."""
    if prompts.count is None:
        return 0
    if engine.arguments.explain:
        return max((len(tokens) for _, tokens in _encoded(engine, prompts)), default=0)
    for prompt in prompts:
        engine.encoder.check_length(prompt.after(prompts.documents))
    return 0


def _encoded(engine: Engine, prompts: Prompts) -> Iterator[tuple[Prompt, Sequence[int]]]:
    """Each prompt with its tokens, read and encoded only when it is asked for."""
    return ((prompt, engine.encoder.encode(prompt.after(prompts.documents))) for prompt in prompts)


def _answer_all(engine: Engine, prompts: Prompts) -> bool:
    """False if `--check` found a mismatch."""
    arguments, stdout, agreed = engine.arguments, Stdout(), True
    checker = Checker(engine) if arguments.check else None
    size = arguments.batch_size or (_FILE_BATCH_SIZE if arguments.prompt_file else prompts.count)
    streamed = prompts.count == 1 and not arguments.json
    show = stdout.write if streamed else lambda text: None
    keep = arguments.check or not streamed
    waiting, index = _encoded(engine, prompts), 0
    with progress(prompts.count, "prompt", wanted=prompts.count != 1) as bar:
        while batch := list(itertools.islice(waiting, size)):
            answers = engine.answer(
                [tokens for _, tokens in batch], show, interrupted=stdout.is_closed, keep=keep
            )
            bar.clear()
            for (prompt, tokens), answer in zip(batch, answers, strict=True):
                if arguments.json:
                    stdout.write(_as_json(prompt.text, answer) + "\n")
                else:
                    stdout.write("\n" if streamed else ("\n" if index else "") + answer.text + "\n")
                index += 1
                if checker is not None:
                    agreed &= checker.agrees(list(tokens), answer)
            if stdout.is_closed():
                break
            for answer in answers:
                engine.note_if_cut(answer)
            report(rates(answers))
            bar.update(len(answers))
    return agreed


def _as_json(prompt: str, answer: Answer) -> str:
    return json.dumps(
        {
            "prompt": prompt,
            "text": answer.text,
            "prompt_tokens": answer.prompt_tokens,
            "new_tokens": answer.new_tokens,
            "finish_reason": answer.finish_reason,
            "prefill_seconds": round(answer.prefill_seconds, 4),
            "decode_seconds": round(answer.decode_seconds, 4),
        }
    )
