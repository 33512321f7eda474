"""These tests need no POSIX call, so they run on Windows too."""

import errno
import os

import pytest

from models.cli import pipes


def test_a_pipe_through_its_life():
    reading, writing = os.pipe()

    def state():
        return pipes.would_wait(reading), pipes.has_ended(reading)

    assert state() == (True, False)
    os.write(writing, b"ab")
    assert state() == (False, False)
    os.close(writing)
    assert state() == (False, False)
    assert os.read(reading, 9) == b"ab"
    assert state() == (False, True)
    os.close(reading)


def test_a_file_never_waits(tmp_path):
    (path := tmp_path / "empty").touch()
    with path.open("rb") as file:
        assert not pipes.would_wait(file.fileno())


def test_a_full_disk_is_no_broken_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    with pytest.raises(OSError) as caught:
        os.write(writing, b"ab")
    os.close(writing)
    assert pipes.is_broken(caught.value)
    assert not pipes.is_broken(OSError(errno.ENOSPC, "No space left on device"))
