"""The `ropewalk-generate` command."""

import sys
from collections.abc import Sequence

from models.cli.arguments import parse_arguments
from models.cli.prompts import read_prompts

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and gives its exit status."""
    arguments = parse_arguments(argv)
    try:
        prompts = [] if arguments.chat else read_prompts(arguments)
        # Only now, so that help and mistakes in the arguments do not wait for torch.
        from models.cli.run import run

        return run(arguments, prompts)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        print(f"error: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        return 1
