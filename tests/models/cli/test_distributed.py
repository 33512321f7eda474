"""These tests stand in for the process group, which `test_command.py` runs for real."""

import tracemalloc
from unittest import mock

from models.cli import distributed


def test_a_later_rank_neither_shows_nor_keeps_what_it_prints(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(distributed, "dist", mock.Mock(get_rank=lambda: 1))
    monkeypatch.setattr(distributed, "init_device_mesh", mock.Mock())
    with distributed.joined("cpu"):
        tracemalloc.start()
        for number in range(4096):
            print(f"\N{KNOT}{number:1000}", flush=True)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 2**20
    assert capsys.readouterr().out == ""
