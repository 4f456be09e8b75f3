"""However a group ends, it says why exactly once and leaves no process or descriptor."""

import asyncio
import errno
import resource
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from ullage.messages.engine import Exited
from ullage.serving import group as groups
from ullage.serving.group import EngineGroup

TALKATIVE_RANK = """
import json, os, sys, time
from ullage.messages.engine import SealReport
from ullage.messages.framing import frame
os.write(json.loads(sys.argv[1])["stub_descriptor"], frame(SealReport(1, 0)) + frame(SealReport(2, 0)))
time.sleep(60)
"""


def ending_of(size, disturb=None, listener=None):
    """`disturb` is given the ranks' processes once they can dump their stacks."""

    async def run():
        this, events = psutil.Process(), asyncio.Queue()
        children, descriptor_count = set(this.children()), this.num_fds()
        EngineGroup(size, lambda event: (events.put_nowait if isinstance(event, Exited) else listener)(event))
        async with asyncio.timeout(60):
            if disturb:
                ranks = sorted(set(this.children()) - children, key=lambda rank: rank.cmdline())
                while not all(catches(rank, signal.SIGUSR1) for rank in ranks):
                    await asyncio.sleep(0.02)
                disturb(ranks)
            event = await events.get()
        assert set(this.children()) <= children and this.num_fds() <= descriptor_count and events.empty()
        return event.reason

    return asyncio.run(run())


def catches(process, number):
    mask = Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(mask, 16) >> (number - 1) & 1


def test_a_crash_names_the_rank_and_logs_its_stacks(caplog):
    def crash(ranks):
        ranks[1].rlimit(resource.RLIMIT_CORE, (0, 0))
        ranks[1].send_signal(signal.SIGSEGV)

    assert ending_of(2, crash) == "rank 1 was killed by SIGSEGV"
    assert "The stacks of rank 1" in caplog.text and "process.py" in caplog.text


def test_a_signal_without_a_name_is_reported_by_number():
    number = signal.SIGRTMIN + 3
    assert ending_of(1, lambda ranks: ranks[0].send_signal(number)) == f"rank 0 was killed by signal {number}"


@pytest.mark.parametrize(
    ("module", "name", "success_count", "rank"),
    [(socket, "socketpair", 1, 0), (subprocess, "Popen", 1, 1)],  # the event loop takes the first pair
)
def test_a_system_that_is_out_of_descriptors_ends_the_group(monkeypatch, module, name, success_count, rank):
    real, successes = getattr(module, name), iter(range(success_count))

    def failing(*arguments, **keywords):
        if next(successes, None) is None:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(*arguments, **keywords)

    monkeypatch.setattr(module, name, failing)
    assert ending_of(2) == f"rank {rank} could not be started: [Errno 24] Too many open files"


def test_nothing_is_delivered_after_a_report_that_could_not_be_handled(tmp_path, monkeypatch):
    (tmp_path / "talkative_rank.py").write_text(TALKATIVE_RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(groups, "ENGINE_MODULE", "talkative_rank")
    delivered = []

    def listener(report):
        delivered.append(report.allocation_count)
        raise KeyError

    assert ending_of(1, listener=listener) == "a report could not be handled (KeyError)"
    assert delivered == [1]
