"""Implements the `ropewalk-generate` command."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from models.cli.arguments import parse_arguments
from models.cli.prompts import Prompts

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    if sys.stderr is None:  # it was closed, and `print` would then write to stdout
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    arguments = parse_arguments(argv)
    try:
        prompts = Prompts(arguments)
        # Only now, so that help and mistakes in the arguments do not wait for torch.
        from models.cli.run import run

        return run(arguments, prompts)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError, MemoryError, FloatingPointError) as error:
        print(f"error: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
