"""The command's entry point, without the seconds that a new process takes to import torch."""

import pytest

from models.cli import main


@pytest.fixture
def in_process(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as exit:
            assert exit.code == status
        return capsys.readouterr()

    return run
