"""Parses the command's flags. Nothing here imports torch."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_KEEP_FIRST = 4
_DTYPES = ("float32", "bfloat16", "float16")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def _file_or_stdin(text: str) -> Path | str:
    """Keep "-" as a string, since `Path` would confuse it with "./-"."""
    return text if text == "-" else Path(text)


def _value(
    convert: Callable[[str], Any], expected: str, accepts: Callable[[Any], object]
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if accepts(value := convert(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


_COUNT = _value(int, "a whole number above 0", lambda n: 0 < n < 2**62)
_WHOLE = _value(int, "a whole number from 0", lambda n: 0 <= n < 2**62)
_THREADS = _value(int, "a whole number from 1 to 1024", lambda n: 0 < n <= 1024)
_TEMPERATURE = _value(float, "a number from 0", lambda x: 0 <= x < math.inf)
_FACTOR = _value(float, "a number above 0", lambda x: 0 < x < math.inf)
_SHARE = _value(float, "a number above 0 and at most 1", lambda x: 0 < x <= 1)
_SHARE_OR_ZERO = _value(float, "a number from 0 to 1", lambda x: 0 <= x <= 1)
_OBJECT = _value(json.loads, "a JSON object", lambda x: isinstance(x, dict))
_MESSAGE = _value(str, "text in UTF-8", lambda text: text.encode() is not None)  # may be empty
_TEXT = _value(str, "some text in UTF-8", str.encode)


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag could make one ambiguous, and break a script.
    parser = _Parser(
        prog="ropewalk-generate",
        allow_abbrev=False,
        description="Generate text with a Qwen, DeepSeek, Llama or Mistral model.",
    )

    group = parser.add_argument_group("input (standard input if none is given)")
    source = group.add_mutually_exclusive_group()
    source.add_argument(
        "--prompt", action="append", type=_TEXT, metavar="TEXT", help="repeat it to run a batch"
    )
    source.add_argument(
        "--prompt-file", type=_file_or_stdin, metavar="FILE", help="one prompt per line; - is standard input"
    )
    source.add_argument(
        "--messages",
        type=_file_or_stdin,
        metavar="FILE",
        help='one conversation per line, as {"messages": [...]}; - is standard input',
    )
    source.add_argument("--chat", action="store_true", help="converse; /help lists the commands")
    group.add_argument(
        "--file",
        action="append",
        default=[],
        metavar="PATH",
        help="put this text before each prompt; - is standard input; repeatable",
    )
    group.add_argument("--system", type=_MESSAGE, metavar="TEXT", help="system message")
    group.add_argument(
        "--chat-template", type=Path, metavar="FILE", help="a Jinja template, in place of the model's own"
    )
    group.add_argument(
        "--chat-template-kwargs", type=_OBJECT, metavar="JSON", help="such as '{\"enable_thinking\": false}'"
    )
    group.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    group.add_argument(
        "--batch-size",
        type=_COUNT,
        metavar="N",
        help="prompts run together (default: all --prompt flags, or 8 lines)",
    )

    group = parser.add_argument_group("output")
    group.add_argument(
        "--max-new-tokens", type=_COUNT, default=256, metavar="N", help="per answer (default: 256)"
    )
    group.add_argument(
        "--stop",
        action="append",
        type=_TEXT,
        default=[],
        metavar="TEXT",
        help="end an answer before this text; repeatable",
    )
    group.add_argument("--json", action="store_true", help="print one JSON object per prompt")
    group.add_argument(
        "--check", action="store_true", help="compare with transformers; exit with 1 on a mismatch"
    )
    group.add_argument("--explain", action="store_true", help="print the operators in use and the cache size")

    group = parser.add_argument_group("sampling")
    group.add_argument(
        "--sample", action="store_true", help="use the checkpoint's settings, unless a flag below is given"
    )
    group.add_argument("--temperature", type=_TEMPERATURE, metavar="X", help="default: 0, which is greedy")
    group.add_argument("--top-k", type=_COUNT, metavar="N", help="sample among the N likeliest tokens")
    group.add_argument(
        "--top-p", type=_SHARE, metavar="X", help="sample among the likeliest tokens that add up to X"
    )
    group.add_argument(
        "--min-p",
        type=_SHARE_OR_ZERO,
        metavar="X",
        help="sample among the tokens that are at least X times as likely as the likeliest",
    )
    group.add_argument("--repetition-penalty", type=_FACTOR, metavar="X", help="above 1 discourages repeats")
    group.add_argument(
        "--seed",
        action="extend",
        nargs="+",
        type=_WHOLE,
        metavar="N",
        help="makes sampling repeatable; one for all prompts, or one for each",
    )

    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", default=DEFAULT_MODEL, metavar="NAME", help="Hub name or folder (default: %(default)s)"
    )
    group.add_argument(
        "--adapter",
        type=_TEXT,
        metavar="NAME",
        help="Hub name or folder of a LoRA adapter to merge, or none to leave out the model's own",
    )
    group.add_argument(
        "--draft",
        type=_TEXT,
        metavar="NAME",
        help="a small model that proposes tokens, or lookup to search the text: the same answer, sooner",
    )
    group.add_argument("--revision", metavar="NAME", help="branch, tag or commit on the Hub")
    group.add_argument(
        "--device", default="cpu", metavar="NAME", help="cpu (default), cuda, cuda:1, npu, ..."
    )
    group.add_argument(
        "--dtype",
        choices=_DTYPES,
        help="default: weights as stored, float32 arithmetic on a CPU",
    )
    group.add_argument(
        "--quantize", choices=("int8", "int4"), help="round the weights as they load, for memory and speed"
    )
    group.add_argument("--cache-dtype", choices=_DTYPES, help="default: that of the arithmetic")
    group.add_argument("--threads", type=_THREADS, metavar="N", help="CPU threads")
    group.add_argument(
        "--backend", choices=("reference", "cpu", "cuda", "npu"), help="default: that of the device"
    )
    group.add_argument(
        "--rotary",
        choices=("ascend", "torchair"),
        help="rotary module (default: ascend; torchair with --compile)",
    )
    group.add_argument("--compile", action="store_true", help="decode as one graph")
    group.add_argument(
        "--rope-scaling", type=_OBJECT, metavar="JSON", help='such as \'{"rope_type": "yarn", "factor": 4}\''
    )
    group.add_argument(
        "--window", type=_COUNT, metavar="N", help="attend to the last N tokens, for a context without end"
    )
    group.add_argument(
        "--keep-first",
        type=_WHOLE,
        metavar="K",
        help=f"also attend to the first K (default: {DEFAULT_KEEP_FIRST} with --window)",
    )
    return parser


_CONFLICTS = {
    "--raw": (
        ("--chat", "--messages", "--system", "--chat-template", "--chat-template-kwargs"),
        "it needs the chat template",
    ),
    "--chat": (("--json", "--check", "--batch-size"), "a chat has no list of prompts"),
    "--check": (
        ("--sample", "--temperature", "--repetition-penalty", "--window", "--keep-first"),
        "it compares plain greedy decoding",
    ),
}


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    arguments = parser.parse_args(argv)
    for flag, (others, reason) in _CONFLICTS.items():
        for other in others:
            if all(getattr(arguments, name[2:].replace("-", "_")) not in (None, 0) for name in (flag, other)):
                parser.error(f"{flag} cannot be used with {other}: {reason}")
    source = arguments.prompt or arguments.prompt_file or arguments.messages or "-"
    if [*arguments.file, source].count("-") > 1:
        parser.error(
            "--file - takes all of standard input, so give it once, with --prompt or a file of prompts"
        )
    if arguments.compile and arguments.rotary == "ascend":
        parser.error("--compile needs --rotary torchair")
    if arguments.device == "meta":
        parser.error("--device meta holds no weights to generate with")
    arguments.rotary = arguments.rotary or ("torchair" if arguments.compile else "ascend")
    if arguments.adapter == "none":
        arguments.adapter = False
    if arguments.keep_first is None:
        arguments.keep_first = DEFAULT_KEEP_FIRST if arguments.window else 0
    return arguments
