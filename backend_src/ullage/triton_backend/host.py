"""The event loop that a model lives on, with its two ways in: Triton's `execute`, and the private socket."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

import msgspec

from ullage.triton_backend.addresses import Address, failure_path, find_addresses, has_died
from ullage.triton_backend.calls import Call, Caller
from ullage.triton_backend.control import AskStatus, Drain, Status
from ullage.triton_backend.courier import Courier
from ullage.triton_backend.inputs import read_call
from ullage.triton_backend.relay import MAX_LINE_BYTES, RelayedCaller, write_line
from ullage.triton_backend.replies import CancellationPoller, TritonCaller
from ullage.triton_backend.stub import exit_with_server

logger = logging.getLogger("ullage")

T = TypeVar("T")

_SOCKET_BACKLOG = 4096
_STATUS_TIMEOUT_SECONDS = 3
_LAST_RESPONSES_SECONDS = 2
# Triton unloads a model only after its own requests have ended, so this is for relayed ones.
_UNLOAD_DRAIN_SECONDS = 20


class Service(Protocol):
    """What a model does. Every method is called on the loop, `status` even before `start` has returned."""

    async def start(self, courier: Courier) -> None: ...

    async def status(self) -> Status: ...

    async def answer(self, call: Call, caller: Caller) -> None:
        """Gives the caller exactly one ending, and never raises."""

    async def drain(self, timeout_seconds: float) -> None: ...

    async def close(self) -> None:
        """Also called after a `start` that raised, or was never reached."""


class Host:
    """The public methods are for Triton's threads; all state belongs to the loop's."""

    def __init__(self, service: Service, address: Address) -> None:
        self._service = service
        self._address = address
        self._answers: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Server | None = None
        # Not uvloop, which calls a reader only once after a reset: a dead engine could go unnoticed.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="ullage-loop", daemon=True)
        self._thread.start()
        exit_with_server(address)
        try:
            self._wait_for(self._start())
        except BaseException:
            try:
                self._stop()
            except Exception:  # it must not take the place of the reason for the failure
                logger.exception("Cleaning up after a failed load failed too")
            raise

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            self._loop.call_soon_threadsafe(self._begin, read_call(request), request.get_response_sender())

    def is_ready(self) -> bool:
        try:
            return self._wait_for(self._service.status(), _STATUS_TIMEOUT_SECONDS).ready
        except TimeoutError:
            return False

    def close(self) -> None:
        try:
            self._wait_for(self._drain(_UNLOAD_DRAIN_SECONDS))
        finally:
            self._stop()

    def _wait_for(self, work: Coroutine[Any, Any, T], timeout_seconds: float | None = None) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(timeout_seconds)

    def _stop(self) -> None:
        try:
            self._wait_for(self._close())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _start(self) -> None:
        self._courier = Courier()
        self._poller = CancellationPoller(self._courier)
        self._forget_earlier_loads()
        with self._address.short_path() as path:
            self._listener = await asyncio.start_unix_server(
                self._converse, path, limit=MAX_LINE_BYTES, backlog=_SOCKET_BACKLOG
            )
        self._address.path.chmod(0o600)
        await self._service.start(self._courier)

    def _forget_earlier_loads(self) -> None:
        failure_path(self._address).unlink(missing_ok=True)
        for address in find_addresses(self._address.server_id):
            if address.model_hash == self._address.model_hash and has_died(address):
                address.path.unlink(missing_ok=True)

    def _begin(self, call: Call, sender: Any) -> None:
        self._start_answer(call, TritonCaller(sender, self._courier, self._poller))

    def _start_answer(self, call: Call, caller: Caller) -> asyncio.Task[None]:
        task = asyncio.create_task(self._service.answer(call, caller))
        self._answers.add(task)
        task.add_done_callback(self._answers.discard)
        return task

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A question cut short means that the asker went away.
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            match msgspec.json.decode(await reader.readuntil(b"\n"), type=AskStatus | Drain | Call):
                case AskStatus():
                    write_line(writer, await self._service.status())
                case Drain(timeout_seconds):
                    await self._drain(timeout_seconds)
                    write_line(writer, await self._service.status())
                case call:
                    await self._start_answer(call, RelayedCaller(reader, writer))

    async def _drain(self, timeout_seconds: float) -> None:
        deadline = self._loop.time() + timeout_seconds + _LAST_RESPONSES_SECONDS
        await self._service.drain(timeout_seconds)
        if self._answers:
            await asyncio.wait(self._answers, timeout=deadline - self._loop.time())

    async def _close(self) -> None:
        self._address.path.unlink(missing_ok=True)
        if self._listener is not None:
            self._listener.close()
        await self._service.close()
        self._poller.close()
        await self._courier.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_default_executor()
