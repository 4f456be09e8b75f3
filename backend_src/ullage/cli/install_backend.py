"""`ullage install-backend`: repositories with `backend: "vllm"` then load unchanged in an existing Triton."""

from pathlib import Path
from typing import Annotated

import typer

from ullage.cli.problems import CommandError, exit_on_problem
from ullage.cli.repository import MODEL_PY, write_files


def install_backend(
    backend_directory: Annotated[
        Path, typer.Argument(help="The folder that holds Triton's backends.")
    ] = Path("/opt/tritonserver/backends"),
    replace: Annotated[
        bool, typer.Option("--replace", help="Move an existing vllm backend aside, to vllm.original.")
    ] = False,
) -> None:
    """Install Ullage as the `vllm` backend of a Triton whose Python can import Ullage."""
    target, original = backend_directory / "vllm", backend_directory / "vllm.original"
    with exit_on_problem():
        if not (backend_directory / "python" / "libtriton_python.so").exists():
            raise CommandError(
                f"{backend_directory} has no python/libtriton_python.so; name the backends folder of a "
                "Triton that includes the Python backend."
            )
        if _holds_another_backend(target):
            if not replace:
                raise CommandError(
                    f"{target} holds another backend; pass --replace to move it to {original}."
                )
            if original.exists():
                raise CommandError(f"{original} is in the way of keeping {target}; move one of them away.")
            target.rename(original)
            print(f"Moved the existing backend to {original}.")
        write_files(target, {"model.py": MODEL_PY})
    print(f'Installed {target}. Models with backend: "vllm" run on Ullage when Triton next starts.')


def _holds_another_backend(folder: Path) -> bool:
    entry = folder / "model.py"
    if entry.is_file():
        return b"from ullage.triton_backend" not in entry.read_bytes()
    return folder.exists() and any(folder.iterdir())
