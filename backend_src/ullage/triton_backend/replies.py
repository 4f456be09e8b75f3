"""Responses to Triton's clients, and noticing when one has gone away."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from ullage.messages.errors import RequestError
from ullage.triton_backend.calls import Cancellable, Failure, Outputs
from ullage.triton_backend.courier import Courier
from ullage.triton_backend.tensors import OUTPUTS

POLL_INTERVAL_SECONDS = 0.1
QUEUED_POLLS_PER_INTERVAL = 64

_NUMPY_TYPES = {"TYPE_STRING": np.object_, "TYPE_FP32": np.float32, "TYPE_UINT32": np.uint32}


class TritonCaller:
    """Owns one response sender, which only the courier's thread touches."""

    def __init__(self, sender: Any, courier: Courier, poller: CancellationPoller) -> None:
        self._sender = sender  # None once FINAL is sent: Triton frees it then, and unload waits for ours
        self._courier = courier
        self._poller = poller
        self.gone = False

    def watch(self, work: Cancellable) -> None:
        self._poller.add(self, work)

    async def send(self, outputs: Outputs, *, final: bool) -> None:
        if final:
            self._poller.remove(self)
        if not await self._courier.run(partial(self._send, outputs, final)):
            # A stream with a hole in it must not go on.
            raise RequestError("Triton could not take a response; /dev/shm may be full")

    async def fail(self, failure: Failure) -> None:
        self._poller.remove(self)
        await self._courier.run(partial(self._fail, failure))

    def poll(self) -> None:
        if self._sender is not None and self._sender.is_cancelled():
            self.gone = True

    def _send(self, outputs: Outputs, final: bool) -> None:
        tensors = [
            pb_utils.Tensor(name, np.array(elements, dtype=_NUMPY_TYPES[OUTPUTS[name].data_type]))
            for name, elements in outputs.items()
        ]
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if final else 0
        self._sender.send(pb_utils.InferenceResponse(tensors), flags)
        if final:
            self._sender = None

    def _fail(self, failure: Failure) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            message = failure.message.replace("\0", " ")  # Triton would end the message, and its code, there
            error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, failure.status))
            sender.send(
                pb_utils.InferenceResponse(error=error), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            )


class CancellationPoller:
    """Triton announces no cancellation. Each interval asks about all running work and some queued work."""

    def __init__(self, courier: Courier) -> None:
        self._courier = courier
        self._watched: dict[TritonCaller, Cancellable] = {}  # the longest unpolled first
        self._task: asyncio.Task[None] | None = None

    def add(self, caller: TritonCaller, work: Cancellable) -> None:
        self._watched[caller] = work
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._poll_while_watching())

    def remove(self, caller: TritonCaller) -> None:
        self._watched.pop(caller, None)

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _poll_while_watching(self) -> None:
        while self._watched:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            running = [caller for caller, work in self._watched.items() if work.running]
            queued = [caller for caller, work in self._watched.items() if not work.running]
            due = running + queued[:QUEUED_POLLS_PER_INTERVAL]
            await self._courier.run(partial(_poll_each, due))
            for caller in due:
                if (work := self._watched.pop(caller, None)) is None:
                    continue
                if caller.gone:
                    work.cancel()
                else:
                    self._watched[caller] = work


def _poll_each(callers: list[TritonCaller]) -> None:
    for caller in callers:
        caller.poll()
