"""Looks at pipes on any system, without taking from them or waiting for them, and diverts stdout."""

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterator

if sys.platform == "win32":
    import _winapi
    import msvcrt
else:
    import fcntl
    import select
    import termios


def would_wait(descriptor: int) -> bool:
    """Say whether a read would wait for the writer."""
    if sys.platform != "win32":
        return not select.select([descriptor], [], [], 0)[0]
    mode = os.fstat(descriptor).st_mode
    return _bytes_in(descriptor) == 0 if stat.S_ISFIFO(mode) else not stat.S_ISREG(mode)


def has_ended(descriptor: int) -> bool:
    """Say whether a pipe is empty, and closed by all of its writers."""
    return not would_wait(descriptor) and not _bytes_in(descriptor)


def is_broken(error: OSError) -> bool:
    """Say whether a write failed because the pipe's reader has gone."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


@contextlib.contextmanager
def stdout_on_stderr() -> Iterator[None]:
    """Point the descriptor of stdout at stderr meanwhile, which native code follows too."""
    saved = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        if sys.stdout is not None:
            sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


if sys.platform == "win32":

    def _bytes_in(descriptor: int) -> int | None:
        """Count the bytes in a pipe. One that has ended gives None."""
        try:
            return int(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
        except BrokenPipeError:
            return None

else:

    def _bytes_in(descriptor: int) -> int | None:
        """Count the bytes in a pipe."""
        return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
