"""One rank's life: start, then follow the stub's commands (rank 0) or rank 0's plans (the others)."""

import time

from msgspec.structs import replace
from numba.core import event

from ullage.config.limits import DeviceKind, Limits, resolve_limits
from ullage.execution.collectives import join_ranks
from ullage.execution.loop import StepLoop
from ullage.execution.startup.builder import RunnerBuilder, kernels_for
from ullage.execution.startup.compile_log import CompileLog
from ullage.execution.startup.devices import choose_device, open_device
from ullage.execution.startup.start_runner import start_runner
from ullage.execution.worker.channel import Channel
from ullage.execution.worker.memory_watch import MemoryWatch
from ullage.execution.worker.report_sender import CPU_GAP_SECONDS, ReportSender
from ullage.grammars.constraints import Constraints
from ullage.grammars.mask_process import MaskServer
from ullage.memory.device import ShortOfMemoryError
from ullage.memory.neighbours import explained, sharing_memory
from ullage.messages.engine import Command, LoadFailed, Placement, Ready, Start, StepReport
from ullage.messages.errors import LoadError
from ullage.messages.steps import Runner, StepPlan, StepResult
from ullage.scheduling.block_pool import BlockPool
from ullage.scheduling.scheduler import Policy, Scheduler

_READING_SECONDS = 0.25


def run_rank(placement: Placement) -> None:
    stub = Channel(placement.stub_descriptor, Command)
    peers = [Channel(descriptor, StepPlan) for descriptor in placement.peer_descriptors]
    start: Start = stub.receive()
    settings, frozen = start.settings, start.frozen_plan
    kind = frozen.device if frozen else choose_device(settings)
    neighbours = sharing_memory(start, kind)
    try:
        limits = frozen.limits if frozen else _first_limits(start, kind)
        memory = open_device(
            kind, settings, limits, start.device_index, placement.rank, placement.root_pid, neighbours
        )
        if placement.rendezvous_path:
            join_ranks(
                placement.rendezvous_path, placement.rank, settings.tensor_parallel_size, memory.device
            )
        masks = MaskServer(start) if placement.rank == 0 else None  # before the profile, which must count it
        builder = RunnerBuilder(settings, start.checkpoint, limits, kind, kernels_for(kind), placement.rank)
        with event.install_listener("numba:compile", CompileLog()):
            ready = start_runner(builder, memory, frozen)
    except LoadError as error:
        stub.send(LoadFailed(explained(error, neighbours), isinstance(error, ShortOfMemoryError)))
        stub.receive()  # until killed: leaving now would make the other ranks fail with a less useful reason
        return

    watch = MemoryWatch(memory, ready.plan, stub, reports_use=placement.rank == 0)
    if masks is None:
        _follow(peers[0], ready.runner, watch)
        return
    constraints = Constraints(masks, limits.vocab_size)
    policy = Policy(
        settings.enable_prefix_caching,
        settings.speculative_config,
        constraints.constrain,
        settings.scheduling_policy,
    )
    pool = BlockPool(ready.plan.block_count, ready.plan.layout)
    sender = ReportSender(stub.send, CPU_GAP_SECONDS if kind == "cpu" else 0.0, time.monotonic)
    scheduler = Scheduler(ready.plan.limits, pool, policy, sender.report)

    def report(step: StepReport) -> None:
        constraints.after_step(step.deltas)
        sender.report(step)

    loop = StepLoop(scheduler, _Leader(ready.runner, peers), report)
    stub.send(Ready(ready.plan, ready.slowest_step_seconds))
    while True:
        obey_commands(stub, loop)
        if not loop.step():
            constraints.wait(stub.fileno())
        watch.check(now=not loop.has_work)


def _first_limits(start: Start, kind: DeviceKind) -> Limits:
    limits = resolve_limits(start.settings, start.checkpoint, kind, start.vocab_size)
    if (share := start.share) is None:
        return limits
    return replace(
        limits,
        max_pool_bytes=share.pool_bytes,
        max_grammar_bytes=share.grammar_bytes,
        max_num_seqs=share.sequence_count or limits.max_num_seqs,
    )


def obey_commands(stub: Channel, loop: StepLoop) -> None:
    """Wait until there is work. Then read on only briefly, so that a flood cannot keep steps from running."""
    while not loop.has_work:
        loop.obey(stub.receive())
    deadline = time.monotonic() + _READING_SECONDS
    while command := stub.receive(wait=not loop.has_work):
        loop.obey(command)
        if loop.has_work and time.monotonic() > deadline:
            return


def _follow(leader: Channel, runner: Runner, watch: MemoryWatch) -> None:
    in_flight = 0
    while True:
        plan: StepPlan = leader.receive()
        while in_flight > plan.steps_in_flight:
            runner.collect()
            in_flight -= 1
        runner.launch(plan)
        in_flight += 1
        watch.check(now=False)


class _Leader:
    """Rank 0's runner, which passes each plan on to the other ranks."""

    def __init__(self, runner: Runner, followers: list[Channel]) -> None:
        self._runner = runner
        self._followers = followers
        self.asynchronous = runner.asynchronous

    def launch(self, plan: StepPlan) -> None:
        for follower in self._followers:
            follower.send(plan)
        self._runner.launch(plan)

    def collect(self) -> StepResult:
        return self._runner.collect()
