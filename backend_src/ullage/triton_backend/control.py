"""How the `ullage` command speaks to a stub: a line of JSON each way."""

import socket

import msgspec
from msgspec import Struct

from ullage.triton_backend.addresses import Address


class AskStatus(Struct, frozen=True, tag=True):
    pass


class Drain(Struct, frozen=True, tag=True):
    """Refuse new requests, and answer once those that are open have ended or been failed."""

    timeout_seconds: float


class Status(Struct, frozen=True, kw_only=True):
    model_name: str
    decoupled: bool
    has_chat_template: bool
    live: bool
    ready: bool
    reason: str


def line_of(message: object) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def put_question(address: Address, question: AskStatus | Drain, timeout_seconds: float) -> socket.socket:
    """The connection becomes readable when the answer is there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout_seconds)
        with address.short_path() as path:
            connection.connect(path)
        connection.sendall(line_of(question))
    except OSError:
        connection.close()
        raise
    return connection


def ask_status(address: Address, timeout_seconds: float) -> Status:
    """Raises OSError if the stub is dead, stopped or stuck."""
    with (
        put_question(address, AskStatus(), timeout_seconds) as connection,
        connection.makefile("rb") as lines,
    ):
        line = lines.readline()
    if not line.endswith(b"\n"):
        raise ConnectionResetError
    return msgspec.json.decode(line, type=Status)
