"""With ULLAGE_GPU_DRY_RUN=1 the tests that take `device` run on the CPU at a tiny size, to test the tests."""

import os

import pytest

from ullage.execution.startup.devices import gpu_count


@pytest.fixture(scope="session")
def device():
    if os.environ.get("ULLAGE_GPU_DRY_RUN"):
        return "cpu"
    if not gpu_count():
        pytest.skip("needs an NVIDIA GPU")
    return "cuda"
