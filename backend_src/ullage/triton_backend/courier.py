"""The one thread that makes blocking round trips to tritonserver on behalf of the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import Callable

logger = logging.getLogger("ullage")

_Batch = list[tuple[Callable[[], object], asyncio.Future[bool]]]


class Courier:
    """Runs errands in the order given, in batches: each thread wakes once a batch, not once an errand.

    The order is what keeps a poll from following a request's last response, and metrics ahead of it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: _Batch = []
        self._busy = False
        self._batches: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="ullage-courier", daemon=True)
        self._thread.start()

    def run(self, errand: Callable[[], object]) -> asyncio.Future[bool]:
        """The future tells whether the errand succeeded. A failure has been logged."""
        done = self._loop.create_future()
        self._waiting.append((errand, done))
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._dispatch)
        return done

    async def close(self) -> None:
        await self.run(lambda: None)
        self._batches.put(None)
        self._thread.join()

    def _dispatch(self) -> None:
        batch, self._waiting = self._waiting, []
        self._busy = bool(batch)
        if batch:
            self._batches.put(batch)

    def _work(self) -> None:
        while (batch := self._batches.get()) is not None:
            results = [(done, _attempt(errand)) for errand, done in batch]
            batch.clear()  # or an idle server would keep its last replies in memory
            self._loop.call_soon_threadsafe(self._settle, results)

    def _settle(self, results: list[tuple[asyncio.Future[bool], bool]]) -> None:
        for done, succeeded in results:
            if not done.cancelled():
                done.set_result(succeeded)
        # After the woken tasks have run, so that the next batch includes them.
        self._loop.call_soon(self._dispatch)


def _attempt(errand: Callable[[], object]) -> bool:
    try:
        errand()
    except Exception:
        logger.exception("A call to tritonserver failed")
        return False
    return True
