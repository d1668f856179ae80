"""Fixtures that every test may use: the folders of tiny models with random weights."""

import pytest


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Return a function from a model family to the folder of a tiny model. Each model is made only once."""
    from tests import tiny  # This imports torch, which many tests do without.

    folders = {}

    def folder(family="llama"):
        if family not in folders:
            folders[family] = tiny.save(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return folder


@pytest.fixture
def model_folder(tiny_folder):
    """Return the folder of a tiny Llama. Tests share it, so they must not change it."""
    return tiny_folder()
