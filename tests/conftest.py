import pytest


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny Llama, and the same model in transformers."""
    from tests.support.tiny import save_tiny

    folder = tmp_path_factory.mktemp("tiny-llama")
    return folder, save_tiny(folder)
