import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from tests.deployment.containers import Pod
from tests.deployment.image import Image
from tests.deployment.programs import TOOLS


@pytest.fixture(scope="session")
def image():
    assert os.geteuid() == 0, "these tests need root, to mount a pod's volumes and to become its user"
    assert (TOOLS / "stamp").exists(), "run .ci/tools, as `make test-deployment` does"
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:  # beside the files that it links to
        yield Image(Path(folder))


@pytest.fixture
def start_pod(image, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield lambda **values: stack.enter_context(Pod(image, tmp_path_factory.mktemp("pod"), **values))
