"""What the command does once its flags are read."""

import argparse
import io
import json
import sys

import torch
from transformers.utils import logging

from models.cli import ranks
from models.cli.chat import chat
from models.cli.check import Checker
from models.cli.engine import Answer, Engine, rates
from models.cli.explain import explain
from models.cli.output import Stdout, progress, report

_FILE_BATCH_SIZE = 8


def run(arguments: argparse.Namespace, prompts: list[str]) -> int:
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)

    with ranks.joined(arguments.device) as mesh:
        engine = Engine(arguments, mesh)
        encoded = [engine.encode(prompt) for prompt in prompts]
        if arguments.explain:
            longest = max(map(len, encoded), default=0)
            report(explain(engine.model, longest + engine.budget(longest)))
        if arguments.chat:
            chat(engine, Stdout())
            return 0
        return 0 if _answer_all(engine, prompts, encoded) else 1


def _answer_all(engine: Engine, prompts: list[str], encoded: list[list[int]]) -> bool:
    """False if `--check` found a mismatch."""
    arguments, stdout, agreed = engine.arguments, Stdout(), True
    checker = Checker(engine) if arguments.check else None
    size = arguments.batch_size or (_FILE_BATCH_SIZE if arguments.prompt_file else len(prompts))
    streamed = len(prompts) == 1 and not arguments.json
    show = stdout.write if streamed else lambda text: None
    keep = arguments.check or not streamed
    with progress(len(prompts), "prompt", wanted=len(prompts) > 1) as bar:
        for start in range(0, len(prompts), size):
            answers = engine.answer(
                encoded[start : start + size], show, interrupted=stdout.is_closed, keep=keep
            )
            bar.clear()
            for index, answer in enumerate(answers, start):
                if arguments.json:
                    stdout.write(_as_json(prompts[index], answer) + "\n")
                else:
                    stdout.write("\n" if streamed else ("\n" if index else "") + answer.text + "\n")
                if checker is not None:
                    agreed &= checker.agrees(encoded[index], answer)
            if stdout.is_closed():
                break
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
