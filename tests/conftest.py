import pytest


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """family -> the folder of a tiny model, made once."""
    from tests import tiny

    folders = {}

    def folder(family="llama"):
        if family not in folders:
            folders[family] = tiny.save(tmp_path_factory.mktemp(family), family)
        return folders[family]

    return folder


@pytest.fixture
def model_folder(tiny_folder):
    return tiny_folder()
