"""Non-ASCII paths in the stub. `ullage serve` may load this file alone, so it imports nothing of ours."""

import codecs
import contextlib
import io
import locale
import os
import sys
from typing import Any


def use_utf8() -> None:
    """Triton starts Python isolated and in the C locale, which fixes its file-name encoding as ASCII.

    That cannot be changed afterwards, but its error handler can: characters outside ASCII then go to the
    system as UTF-8. The usual sources of paths are made to return such characters instead of lone
    surrogates, which Rust libraries and msgpack refuse.
    """
    with contextlib.suppress(UnicodeEncodeError):
        os.fsencode("é")
        return
    escape, readlink = codecs.lookup_error("surrogateescape"), os.readlink

    def encode_as_utf8(error: UnicodeError) -> tuple[str | bytes, int]:
        if isinstance(error, UnicodeEncodeError) and error.encoding == "ascii":
            return error.object[error.start : error.end].encode("utf-8", "surrogateescape"), error.end
        return escape(error)  # type: ignore[arg-type]

    def readlink_as_utf8(path: Any, **options: Any) -> Any:
        target = readlink(path, **options)
        return _decode(os.fsencode(target)) if isinstance(target, str) else target

    codecs.register_error("surrogateescape", encode_as_utf8)
    os.readlink = readlink_as_utf8
    os.getcwd = lambda: _decode(os.getcwdb())  # noqa: PTH109
    os.environ.decodevalue = _decode  # type: ignore[assignment]
    with contextlib.suppress(locale.Error):
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")  # the default encoding of `open`
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
