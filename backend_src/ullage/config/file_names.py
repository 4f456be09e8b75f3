"""Paths in settings, which may be outside ASCII in a Python whose file-name encoding is ASCII.

Triton starts its stub's Python in the C locale, which fixes that encoding for good. There, the os module
takes and gives each non-ASCII byte as a lone surrogate, while msgpack, logs and Rust libraries take only real
text. Where file names are UTF-8, the two conversions change nothing.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_ESCAPED_BYTES = re.compile("[\udc80-\udcff]+")
_GGUF_TYPE = re.compile(r"(.+):([\w-]+)", re.ASCII)


def split_gguf_type(model: str) -> tuple[str, str | None]:
    """`folder:Q4_K_M` and `owner/name:Q4_K_M` name the GGUF file of that type."""
    found = _GGUF_TYPE.fullmatch(model)
    return (found[1], found[2]) if found else (model, None)


def to_os_path(text: str) -> str:
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))


def from_os_path(text: str) -> str:
    """`text` may be a path, or a message that quotes paths."""
    return _ESCAPED_BYTES.sub(lambda run: os.fsencode(run[0]).decode("utf-8", "surrogateescape"), text)


@contextmanager
def folder_alias(folder: str | Path) -> Iterator[str]:
    """A short ASCII name for a folder, valid in this process until the block ends."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
