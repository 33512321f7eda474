"""Its imports are made late: transformers brings Triton, which must first be told to interpret."""

import functools

import pytest

from tests.support.kernels import restored_precision, unrounded_inputs  # noqa: F401


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A family's small random model, and the folder that transformers saved it to. Change neither."""
    from tests.support.checkpoints import small_model

    @functools.cache
    def save(family):
        folder, model = tmp_path_factory.mktemp(family), small_model(family).requires_grad_(False)
        model.save_pretrained(folder)
        return model, folder

    return save


@pytest.fixture
def in_process(capsys):
    """The command's entry point, without the seconds that a new process takes to import torch."""
    from models.cli import main

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            assert main(list(map(str, arguments))) == status
        except SystemExit as exit:
            assert exit.code == status
        return capsys.readouterr()

    return run
