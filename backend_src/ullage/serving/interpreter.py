"""The Python that runs the stub's child processes."""

import sys
from pathlib import Path


def interpreter() -> str:
    """Inside Triton's stub, `sys.executable` need not be a Python at all."""
    program = Path(sys.prefix) / "bin" / f"python3.{sys.version_info.minor}"
    return str(program) if program.exists() else sys.executable
