"""`ullage init`: a model repository to keep, edit and deploy."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ullage.cli.flags import with_setting_flags
from ullage.cli.problems import CommandError, exit_on_problem
from ullage.cli.repository import DEFAULT_MODEL_NAME, repository_files, settings_values, write_files


@with_setting_flags
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or existing model repository.")],
    model: Annotated[str, typer.Option(help="A name on the Hugging Face hub, a folder or a GGUF file.")],
    name: Annotated[str, typer.Option(help="The model's name in Triton.")] = DEFAULT_MODEL_NAME,
    *,
    overrides: dict[str, object],
) -> None:
    """Write a Triton model repository, or add a model to one. Nothing is overwritten."""
    with exit_on_problem():
        # Triton puts the name, unquoted, in a shell command.
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", name, re.ASCII):
            raise CommandError("--name takes up to 128 letters, digits, dots, dashes and underscores.")
        files = repository_files(name, settings_values(model, overrides))
        for taken in sorted({folder / Path(path).parts[0] for path in files}):
            if taken.exists():
                raise CommandError(f"{taken} already exists; remove it, or choose another --name.")
        write_files(folder, files)
    print(f"Wrote {folder / name} and {folder / name}_unary. Serve them with:")
    print(f"  ullage serve --model-repository {shlex.quote(str(folder))}")
