"""What the end-to-end tests of the promises share: exact answers, disturbed streams and a memory watch."""

import asyncio
import contextlib
import gc
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.server import wait_until
from ullage_client import AsyncClient

MIB = 1 << 20
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
LICENSE_PATH = Path(__file__).parents[2] / "LICENSE"
LICENSE_TEXT = " ".join(LICENSE_PATH.read_text().split())
EVERY_OPTION = {
    "temperature": 0.9,
    "top_p": 0.95,
    "top_k": 40,
    "min_p": 0.01,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "repetition_penalty": 1.1,
    "logit_bias": {100: 2.0, 101: -3.0},
    "bad_words": ["never", "not at all"],
    "stop": ["no such text"],
    "min_tokens": 2,
}


class Answer(NamedTuple):
    """Equal only if the text and every bit of every logprob are."""

    text: str
    scores: list
    prompt_scores: list | None
    finish_reason: str


def answers(server, requests, *, once_all_have_begun=None):
    """Stream every `(prompt, options)` at once. A request's first sample is its answer."""
    silent = set(range(len(requests)))

    async def read(client, index, prompt, options):
        replies = []
        async for reply in client.stream(prompt, **{"logprobs": 5} | options):
            replies.append(reply)
            if silent == {index} and once_all_have_begun:
                once_all_have_begun()
            silent.discard(index)
        samples = [reply.samples[0] for reply in replies]
        return Answer(
            "".join(sample.text for sample in samples),
            [score for sample in samples for score in sample.logprobs],
            replies[0].prompt_logprobs,
            samples[-1].finish_reason,
        )

    async def read_all():
        async with AsyncClient(server.grpc_url) as client:
            return await asyncio.gather(*(read(client, i, *request) for i, request in enumerate(requests)))

    gc.disable()  # a tiny model's streams can end during one full collection, before they are disturbed
    try:
        return asyncio.run(read_all())
    finally:
        gc.enable()


def answer(server, prompt, **options):
    return answers(server, [(prompt, options)])[0]


def mixed_requests(count, max_tokens):
    """Short prompts of unequal length: the even ones greedy, the odd ones sampled with every option."""
    common = {"max_tokens": max_tokens, "ignore_eos": True}
    return [
        (
            LICENSE_TEXT[300 * index : 302 * index + 30],
            common | (EVERY_OPTION | {"seed": index} if index % 2 else {"temperature": 0}),
        )
        for index in range(count)
    ]


def assert_idle_and_sealed(server):
    levels = ("ullage_kv_used_blocks", "ullage_running_requests", "ullage_waiting_requests")
    wait_until(lambda: not any(server.metric(level) for level in levels))
    assert server.metric("ullage_allocations_after_seal_total") == 0
    assert "seal was broken" not in server.log


def tree_of(server):
    return [psutil.Process(server.process.pid), *server.descendants()]


def pss_bytes(server):
    total = 0
    for process in tree_of(server):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def rss_bytes(server):
    """For growth. PSS would also grow when a process outside the tree stops sharing a library with it.

    A fork adds only its own pages, since the rest are counted in its parent.
    """
    total = 0
    for process in tree_of(server):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            total += own_bytes(process)
    return total


def own_bytes(process):
    """A fork is known by the kernel's flag: a killed one loses its command line before its shared pages."""
    flags = int(Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    if not flags & _FORKED_WITHOUT_EXEC:
        return process.memory_info().rss
    memory, parent = process.memory_full_info(), process.parent()
    is_vfork = parent and parent.memory_info()[:3] == memory[:3]  # in its parent's memory, until it execs
    return 0 if is_vfork else memory.uss


class PssWatch:
    """The most that the whole process tree's PSS came to before the exit, and the most that its RSS grew."""

    def __init__(self, server):
        self._server = server
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self.peak_bytes = pss_bytes(self._server)
        self._first_rss_bytes, self.growth_bytes = rss_bytes(self._server), 0
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        self._read()
        print(f"PSS at most {self.peak_bytes / MIB:.0f} MiB; RSS grew by {self.growth_bytes / MIB:.0f} MiB")

    def _watch(self):
        while not self._done.wait(0.2):
            self._read()

    def _read(self):
        self.peak_bytes = max(self.peak_bytes, pss_bytes(self._server))
        self.growth_bytes = max(self.growth_bytes, rss_bytes(self._server) - self._first_rss_bytes)
