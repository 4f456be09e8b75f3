"""The engine's processes, one per rank: started together, watched together and killed as one."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from msgspec import json

from ullage.messages.engine import Command, Exited, Placement, Report, Start
from ullage.messages.framing import FrameReader, frame

ENGINE_MODULE = "ullage.execution.process"
_STACK_DUMP_SECONDS = 0.3
_REAP_SECONDS = 30.0  # a process stuck in a driver cannot die; its replacement must not wait for ever
_POLL_SECONDS = 0.02
_READ_BYTES = 1 << 16


def root_pid() -> int:
    return int(os.environ.get("ULLAGE_ROOT_PID") or os.getpid())


class EngineGroup:
    """Make it on the event loop's thread: a rank dies when the thread that spawned it does."""

    def __init__(self, size: int, listener: Callable[[Report | Exited], None]) -> None:
        self.listener = listener
        self._ranks: list[_Rank] = []
        self._folder = tempfile.mkdtemp(prefix="ullage-ranks-") if size > 1 else None
        self._ending: asyncio.Task[None] | None = None
        with ExitStack() as links_to_close:
            links = [
                [links_to_close.enter_context(end) for end in socket.socketpair()] for _ in range(size - 1)
            ]
            try:
                for rank in range(size):
                    peers = [link[0] for link in links] if rank == 0 else [links[rank - 1][1]]
                    self._ranks.append(_Rank(rank, peers, self._folder, self._receive))
            except OSError as error:
                self._end(dump_stacks=False, cause=f"rank {len(self._ranks)} could not be started: {error}")

    def send(self, command: Command) -> None:
        if self._ending is None:
            data = frame(command)
            for rank in self._ranks if isinstance(command, Start) else self._ranks[:1]:
                rank.write(data)

    def kill(self, *, dump_stacks: bool) -> None:
        self._end(dump_stacks, cause=None)

    async def close(self) -> None:
        self.listener = lambda _: None
        await self._end(dump_stacks=False, cause=None)

    def _receive(self, report: Report | None) -> None:
        if report is None:
            self._end(dump_stacks=False, cause=None)
        elif self._ending is None:
            self.listener(report)

    def _end(self, dump_stacks: bool, cause: str | None) -> "asyncio.Task[None]":
        if self._ending is None:
            self._ending = asyncio.get_running_loop().create_task(self._take_down(dump_stacks, cause))
        return self._ending

    async def _take_down(self, dump_stacks: bool, cause: str | None) -> None:
        stopped = [f"rank {rank.index} was stopped by a signal" for rank in self._ranks if rank.is_stopped()]
        left_by_itself = [rank for rank in self._ranks if rank.hung_up]
        if dump_stacks:
            for rank in self._ranks:
                rank.signal(signal.SIGUSR1)
                rank.signal(signal.SIGCONT)
            await asyncio.sleep(_STACK_DUMP_SECONDS)
        for rank in self._ranks:
            rank.kill()
        with suppress(TimeoutError):
            async with asyncio.timeout(_REAP_SECONDS):
                while any(rank.process.poll() is None for rank in self._ranks):
                    await asyncio.sleep(_POLL_SECONDS)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        causes = [cause] if cause else stopped + [rank.fate() for rank in left_by_itself]
        self.listener(Exited(", ".join(causes) or "it was killed"))


class _Rank:
    def __init__(
        self,
        index: int,
        peers: list[socket.socket],
        folder: str | None,
        receive: Callable[[Report | None], None],
    ) -> None:
        self.index = index
        self.hung_up = False
        self._receive = receive
        self._reader = FrameReader(Report)
        self._unsent = bytearray()  # bounded by the quota, since it holds each open request at most once
        self._loop = asyncio.get_running_loop()
        self._socket, theirs = socket.socketpair()
        with theirs:
            placement = Placement(
                rank=index,
                parent_pid=os.getpid(),
                root_pid=root_pid(),
                stub_descriptor=theirs.fileno(),
                peer_descriptors=[peer.fileno() for peer in peers],
                rendezvous_path=folder and f"{folder}/store",
            )
            self.process = subprocess.Popen(
                [_interpreter(), "-P", "-m", ENGINE_MODULE, json.encode(placement).decode()],
                stdin=subprocess.DEVNULL,
                pass_fds=[placement.stub_descriptor, *placement.peer_descriptors],
                start_new_session=True,  # or Ctrl-C would kill it while streams drain
            )
        self._socket.setblocking(False)
        self._loop.add_reader(self._socket, self._read)

    def write(self, data: bytes) -> None:
        was_idle = not self._unsent
        self._unsent += data
        if was_idle:
            self._flush()
            if self._unsent:
                self._loop.add_writer(self._socket, self._flush)

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def kill(self) -> None:
        self._loop.remove_reader(self._socket)
        self._loop.remove_writer(self._socket)
        self._socket.close()
        if self.process.returncode is None:  # not reaped, so the id is still its own
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with any compiler that it was running

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED
        return False

    def fate(self) -> str:
        code = self.process.returncode
        if code is None or code >= 0:
            return f"rank {self.index} exited with code {code}"
        hint = " (perhaps by the out-of-memory killer)" if -code == signal.SIGKILL else ""
        return f"rank {self.index} was killed by {signal.Signals(-code).name}{hint}"

    def _flush(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            return
        except ConnectionError:
            self._unsent.clear()  # the reader will see that it has gone
        if not self._unsent:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        if not data:
            self.hung_up = True
            self._loop.remove_reader(self._socket)
            self._receive(None)
        for report in self._reader.feed(data):
            self._receive(report)


def _interpreter() -> str:
    """Inside Triton's stub, `sys.executable` need not be a Python at all."""
    program = Path(sys.prefix) / "bin" / f"python3.{sys.version_info.minor}"
    return str(program) if program.exists() else sys.executable
