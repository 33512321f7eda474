import functools

import pytest

from tests.checkpoints import small_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A family's small random model, and the folder that transformers saved it to. Change neither."""

    @functools.cache
    def save(family):
        folder, model = tmp_path_factory.mktemp(family), small_model(family).requires_grad_(False)
        model.save_pretrained(folder)
        return model, folder

    return save
