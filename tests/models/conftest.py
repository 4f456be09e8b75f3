import functools
import shutil

import pytest

from tests.support.families import save_case


@pytest.fixture(scope="session")
def saved_case(tmp_path_factory):
    """By name, a case's folder and its transformers model. Neither may be changed."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_case(folder, name)

    return save


@pytest.fixture
def copied_case(saved_case, tmp_path):
    """As `saved_case`, in a folder that the test may damage."""

    def copy(name):
        folder, model = saved_case(name)
        return shutil.copytree(folder, tmp_path / name), model

    return copy
