"""Runs the command once its flags are parsed."""

import argparse
import io
import json
import sys
import textwrap
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from transformers.utils import logging

from models.cli import distributed
from models.cli.answers import Answer, Answering, note_if_cut
from models.cli.chat import chat
from models.cli.check import Checker, refuse_without_a_peer
from models.cli.engine import Engine
from models.cli.explain import explain
from models.cli.output import Stdout, progress, report
from models.cli.prompts import Prompt, Prompts
from models.decoder import CausalLM

_FILE_BATCH_SIZE = 8


def run(arguments: argparse.Namespace, prompts: Prompts) -> int:
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    if not arguments.check and arguments.dtype != "float32":
        torch.set_float32_matmul_precision("high")

    with distributed.joined(arguments.device) as mesh:
        engine = Engine(arguments)
        longest = _check_ahead(engine, prompts)
        if prompts.leave_stdin_unread():
            engine.note("standard input is not read; --file - puts it before each prompt")
        engine.read_weights(mesh)
        if arguments.explain:
            report(explain(engine.model, longest + engine.budget(longest)))
            if isinstance(engine.draft, CausalLM):
                report(
                    "draft:\n"
                    + textwrap.indent(explain(engine.draft, longest + engine.budget(longest)), "  ")
                )
        if arguments.chat:
            chat(engine, Stdout(), prompts.documents)
            return 0
        return 0 if _answer_all(engine, prompts, longest) else 1


def _check_ahead(engine: Engine, prompts: Prompts) -> int:
    """Refuse what needs no weights to refuse. Return the longest prompt's length, if a flag needs it."""
    arguments = engine.arguments
    if arguments.seed and len(arguments.seed) not in (1, prompts.count):
        others = f", or one for each prompt ({prompts.count:,})" if prompts.count else " for a chat or a pipe"
        raise ValueError(f"--seed has {len(arguments.seed):,} values; expected one{others}")
    if arguments.check:
        refuse_without_a_peer(engine)
    if arguments.chat and prompts.documents:
        engine.encoder.check(Prompt(prompts.documents, "the text of --file"))
    if prompts.count is None:
        return 0
    if arguments.explain or arguments.compile:
        return max((len(tokens) for _, tokens in _encoded(engine, prompts)), default=0)
    for prompt in prompts:
        engine.encoder.check(prompt.after(prompts.documents))
    return 0


def _encoded(engine: Engine, prompts: Prompts) -> Iterator[tuple[Prompt, Sequence[int]]]:
    """Yield each prompt with its tokens, read and encoded only when it is asked for."""
    return ((prompt, engine.encoder.encode(prompt.after(prompts.documents))) for prompt in prompts)


def _answer_all(engine: Engine, prompts: Prompts, longest: int) -> bool:
    """Print every answer, and return False if `--check` found a mismatch."""
    arguments, stdout, agreed = engine.arguments, Stdout(), True
    checker = Checker(engine) if arguments.check else None
    size = arguments.batch_size or (len(arguments.prompt) if arguments.prompt else _FILE_BATCH_SIZE)
    streamed = prompts.count == 1 and not arguments.json
    show = stdout.write if streamed else lambda text: None
    answering = Answering(engine, show, stdout.is_closed, keep=arguments.check or not streamed)
    unanswered: deque[Prompt] = deque()

    def tokens() -> Iterator[Sequence[int]]:
        for prompt, own in _encoded(engine, prompts):
            unanswered.append(prompt)
            yield own

    with progress(prompts.count, "prompt", wanted=prompts.count != 1) as bar:
        for index, answer in enumerate(answering.run(tokens(), size, longest, ready=prompts.is_ready)):
            bar.clear()
            prompt = unanswered.popleft()
            if arguments.json:
                stdout.write(_as_json(prompt, answer, bool(arguments.messages)) + "\n")
            else:
                stdout.write("\n" if streamed else ("\n" if index else "") + answer.text + "\n")
            if checker is not None:
                agreed &= checker.agrees(list(answer.prompt), answer)
            if stdout.is_closed():
                return agreed
            note_if_cut(engine, answer)
            bar.update()
    report(str(answering.rates))
    return agreed


def _as_json(prompt: Prompt, answer: Answer, with_messages: bool) -> str:
    messages = [{"role": each.role, "content": each.content} for each in prompt.messages()]
    return json.dumps(
        {
            **({"messages": messages} if with_messages else {}),
            "prompt": prompt.text,
            "text": answer.text,
            "prompt_tokens": len(answer.prompt),
            "new_tokens": answer.new_tokens,
            "finish_reason": answer.finish_reason,
            "prefill_seconds": round(answer.prefill_seconds, 4),
            "decode_seconds": round(answer.decode_seconds, 4),
        }
    )
