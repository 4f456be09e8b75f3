"""Both ends of a call that the unary model passes to the decoupled one over its socket.

Triton's own way to call another model (BLS) would lose error codes and cancellation on 2.51, and
would hold one of 32 server threads for each open call.
"""

import asyncio
import contextlib
import os
import random

import msgspec

from ullage.messages.errors import RequestCancelledError, UnavailableError
from ullage.triton_backend.addresses import Address, find_addresses, identity_of, short_hash
from ullage.triton_backend.calls import Call, Caller, Cancellable, Failure, Outputs, failure_of
from ullage.triton_backend.control import AskStatus, Status, line_of

MAX_LINE_BYTES = 1 << 30  # never reached: both ends are ours, and inputs and replies are bounded
_READY_TIMEOUT_SECONDS = 1  # well within the time that a probe gives the unary model itself


class Answer(msgspec.Struct, frozen=True):
    outputs: Outputs = {}
    failure: Failure | None = None


def write_line(writer: asyncio.StreamWriter, message: object) -> None:
    """The other end may have gone, which is no error."""
    if not writer.is_closing():
        writer.write(line_of(message))


class RelayedCaller:
    """The decoupled model's end. The other end cancels by closing the connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def watch(self, work: Cancellable) -> None:
        def cancel(closed: asyncio.Task[bytes]) -> None:
            if not closed.cancelled():
                closed.exception()  # a reset is a close too, and needs no log line
            work.cancel()

        self._closed = asyncio.create_task(self._reader.read())
        self._closed.add_done_callback(cancel)

    async def send(self, outputs: Outputs, *, final: bool) -> None:
        assert final, "relayed calls are never streamed"
        write_line(self._writer, Answer(outputs))

    async def fail(self, failure: Failure) -> None:
        write_line(self._writer, Answer(failure=failure))


class _OpenCall:
    running = False  # only the other end knows, so these are polled in rotation

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        self._writer.transport.abort()


async def relay(model_name: str, call: Call, caller: Caller) -> None:
    """The unary model's end."""
    try:
        answer = await _exchange(model_name, call, caller)
        if answer.failure is None:
            await caller.send(answer.outputs, final=True)
        else:
            await caller.fail(answer.failure)
    except Exception as error:  # Triton would only log it, and leave the client waiting for ever
        await caller.fail(failure_of(error))


async def _exchange(model_name: str, call: Call, caller: Caller) -> Answer:
    reader, writer = await _connect(model_name)
    open_call = _OpenCall(writer)
    try:
        caller.watch(open_call)
        write_line(writer, call)
        line = await reader.readline()
    except ConnectionError:
        line = b""
    finally:
        writer.close()
    if open_call.cancelled:
        raise RequestCancelledError
    if not line.endswith(b"\n"):
        raise UnavailableError(f"The model {model_name} stopped before it answered; try again")
    return msgspec.json.decode(line, type=Answer)


async def _connect(model_name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for address in _copies_of(model_name):
        with contextlib.suppress(OSError):
            return await _open(address)
    raise UnavailableError(f"The model {model_name}, which this one passes its requests to, is not ready")


async def is_ready(model_name: str) -> bool:
    """Whether some copy of the model says that it takes requests."""
    return any(await asyncio.gather(*map(_says_ready, _copies_of(model_name))))


async def _says_ready(address: Address) -> bool:
    try:
        async with asyncio.timeout(_READY_TIMEOUT_SECONDS):
            reader, writer = await _open(address)
            with contextlib.closing(writer):
                write_line(writer, AskStatus())
                return msgspec.json.decode(await reader.readuntil(b"\n"), type=Status).ready
    except (OSError, asyncio.IncompleteReadError):  # a timeout is an OSError
        return False


async def _open(address: Address) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with address.short_path() as path:
        return await asyncio.open_unix_connection(path, limit=MAX_LINE_BYTES)


def _copies_of(model_name: str) -> list[Address]:
    """Shuffled, to spread calls over the instances of an `instance_group`."""
    addresses = find_addresses(str(identity_of(os.getppid())))
    copies = [address for address in addresses if address.model_hash == short_hash(model_name)]
    return random.sample(copies, len(copies))
