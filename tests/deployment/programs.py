"""Where the deployment's files are, and the programs that `.ci/tools` installs to check them."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"
TOOLS = ROOT / "build" / "tools"


def program(name):
    found = [path for path in (TOOLS / "bin" / name, TOOLS / "python" / "bin" / name) if path.exists()]
    assert found, f"{name} is missing; run .ci/tools, as `make test-deployment` does"
    return found[0]


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stdout}{result.stderr}"
    return result.stdout
