"""Keeps open requests moving: watches completed steps from outside, and replaces an engine that stops.

It does no I/O and is handed its clock, so the simulator runs exactly this code.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import Protocol

from ullage.messages.engine import (
    Command,
    Exited,
    LoadFailed,
    Occupancy,
    Ready,
    Report,
    SealReport,
    StepReport,
)
from ullage.messages.errors import EngineCrashError, RequestError, UnavailableError
from ullage.messages.status import Health
from ullage.serving.crashes import BAN_SECONDS, RESTART_LIMIT, RESTART_WINDOW_SECONDS, CrashRecord
from ullage.serving.dispatch import Dispatch
from ullage.serving.journal import Entry

logger = logging.getLogger("ullage")

_MEMORY_RETRY_SECONDS = 5.0


class EngineHandle(Protocol):
    """An engine group. Its last event is `Exited`, which `kill` guarantees."""

    def send(self, command: Command) -> None: ...

    def kill(self, *, dump_stacks: bool) -> None: ...


@dataclass(frozen=True)
class Deadlines:
    step_seconds: float
    restart_seconds: float


@dataclass
class Totals:
    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    replays: int = 0
    allocations_after_seal: int = 0


class _State(Enum):
    SERVING = auto()
    DYING = auto()
    RESTING = auto()  # no engine, and none may start yet
    STARTING = auto()


class Supervisor:
    def __init__(
        self,
        first: Ready,
        engine: EngineHandle,
        launch: Callable[[], EngineHandle],
        deadlines: Deadlines,
        clock: Callable[[], float],
    ) -> None:
        self.plan = first.plan
        self.occupancy = Occupancy()
        self.totals = Totals()
        self._engine = engine
        self._launch = launch
        self._deadlines = deadlines
        self._clock = clock
        self._crashes = CrashRecord(clock)
        self._open: dict[Entry, None] = {}  # oldest first
        self._dispatch = Dispatch(engine.send)
        self._isolated: Entry | None = None
        self._state = _State.SERVING
        self._deadline = inf  # for the next report, if one is owed, or start; or the end of a rest
        self._down_since = 0.0
        self._trouble = ""
        self._short_of_memory = False

    @property
    def open_entries(self) -> list[Entry]:
        return list(self._open)

    def health(self) -> Health:
        if self._state is _State.SERVING:
            return Health(live=True, ready=True, reason="serving")
        if self._crashes.over_limit:
            limit = f"more than {RESTART_LIMIT} times in {RESTART_WINDOW_SECONDS:.0f} s"
            return Health(live=False, ready=False, reason=f"the engine failed {limit}; last: {self._trouble}")
        return Health(live=True, ready=False, reason=f"the engine is being replaced: {self._trouble}")

    def check_available(self) -> None:
        """Requests wait through a restart, but not for an engine that is not coming."""
        if self._state is not _State.SERVING:
            health = self.health()
            if not health.live or self._clock() > self._down_since + self._deadlines.restart_seconds:
                raise UnavailableError(f"The model is unhealthy, so try another replica: {health.reason}")

    def submit(self, entry: Entry) -> None:
        self.check_available()
        if self._crashes.is_banned(entry):
            raise EngineCrashError(
                f"The same request crashed the engine, so it is refused for {BAN_SECONDS:.0f} s. Change it."
            )
        self._open[entry] = None
        if self._state is _State.SERVING and self._isolated is None:
            self._give(entry)

    def end(self, entry: Entry, error: RequestError) -> None:
        """The one way to end a request early. It does nothing to one that has ended."""
        entry.fail(error)
        self._close(entry)

    def end_all(self, error: RequestError) -> None:
        for entry in reversed(self.open_entries):
            self.end(entry, error)

    def handle(self, event: Report | Exited) -> None:
        match event:
            case StepReport() if self._state is _State.SERVING:
                self._take_step(event)
            case Ready() if self._state is _State.STARTING:
                self._resume(event)
            case LoadFailed() if self._state is _State.STARTING:
                self._short_of_memory = event.short_of_memory
                self._kill(event.message, dump_stacks=False)
            case SealReport():
                self.totals.allocations_after_seal += event.allocation_count + event.compilation_count
                logger.warning("The memory seal was broken, which is a bug; please report it: %s", event)
            case Exited():
                self._bury(event.reason)

    def tick(self) -> None:
        """Call a few times a second."""
        overdue = self._clock() >= self._deadline
        if self._state is _State.SERVING:
            if overdue:
                self._kill(f"no step completed in {self._deadlines.step_seconds:g} s", dump_stacks=True)
            return
        if self._state is _State.STARTING and overdue:
            self._kill(
                f"a replacement was not ready in {self._deadlines.restart_seconds:g} s", dump_stacks=True
            )
        try:
            self.check_available()
        except UnavailableError as error:
            self.end_all(error)
        if self._state is _State.RESTING and overdue and not self._crashes.over_limit:
            self._state, self._deadline = _State.STARTING, self._clock() + self._deadlines.restart_seconds
            self.totals.restarts += 1
            self._engine = self._launch()

    def _take_step(self, report: StepReport) -> None:
        self.totals.preemptions += report.occupancy.preemption_count - self.occupancy.preemption_count
        self.occupancy = report.occupancy
        for delta in report.deltas:
            if (found := self._dispatch.match(delta)) is None:
                continue
            entry, index = found
            if not entry.started:
                self.totals.prompt_tokens += len(entry.admitted.prompt)
                self.totals.prefix_hit_tokens += delta.cached_token_count
            known_count = entry.generated_count
            entry.record(index, delta)
            self.totals.generated_tokens += entry.generated_count - known_count
            if delta.ending or entry.samples[index].finish_reason:
                self._dispatch.retire(delta.sequence_id, abort=not delta.ending)
            if entry.ended:
                self._close(entry)
            elif self._dispatch.has_advanced(entry):
                self._crashes.clear(entry)
                if entry is self._isolated:
                    self._choose_work()
        self._deadline = self._clock() + self._deadlines.step_seconds if self._dispatch else inf

    def _close(self, entry: Entry) -> None:
        self._open.pop(entry, None)
        self._crashes.clear(entry)
        self._dispatch.withdraw(entry)
        if entry is self._isolated and self._state is _State.SERVING:
            self._choose_work()

    def _choose_work(self) -> None:
        """Run one suspect alone if there is any, and otherwise everything."""
        self._isolated = self._crashes.first_suspect(self._open)
        if self._isolated:
            for entry in self._dispatch.entries():
                self._dispatch.withdraw(entry)
        for entry in [self._isolated] if self._isolated else self._open:
            if entry not in self._dispatch:
                self.totals.replays += entry.started
                self._give(entry)

    def _give(self, entry: Entry) -> None:
        # Only a report lifts a deadline, and even an abort gets one. So clients who give up hide no hang.
        self._deadline = min(self._deadline, self._clock() + self._deadlines.step_seconds)
        self._dispatch.submit(entry)

    def _kill(self, why: str, *, dump_stacks: bool) -> None:
        self._go_down(why)
        self._engine.kill(dump_stacks=dump_stacks)

    def _go_down(self, why: str) -> None:
        if self._state is _State.SERVING:
            self._down_since = self._clock()
        self._state, self._trouble = _State.DYING, why

    def _bury(self, reason: str) -> None:
        self._go_down(f"{self._trouble}; {reason}" if self._state is _State.DYING else reason)
        logger.error("The engine stopped: %s. Open requests: %d.", self._trouble, len(self._open))
        present, alone = self._dispatch.entries(), self._dispatch.runs_one_request
        self._dispatch = Dispatch(self._engine.send)
        self._state, self._deadline, self.occupancy = _State.RESTING, self._clock(), Occupancy()
        if self._short_of_memory:
            self._short_of_memory, self._deadline = False, self._clock() + _MEMORY_RETRY_SECONDS
        elif culprit := self._crashes.record(present[: self.plan.limits.max_num_seqs], alone=alone):
            message = f"This request crashed the engine even when alone ({self._trouble}). Change it."
            self.end(culprit, EngineCrashError(message))
        self.tick()

    def _resume(self, ready: Ready) -> None:
        logger.info(
            "The engine was replaced in %.1f s, with %d KV blocks. Continuing %d requests.",
            self._clock() - self._down_since, ready.plan.block_count, len(self._open),
        )  # fmt: skip
        self.plan, self._state, self._dispatch = ready.plan, _State.SERVING, Dispatch(self._engine.send)
        self._deadline = inf
        self._choose_work()
