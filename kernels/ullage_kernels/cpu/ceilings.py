"""Measures what no kernel can exceed on this machine, so that a benchmark can report shares of it."""

import contextlib
import mmap
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ullage_kernels.cpu.language.compiling import compiled, routine
from ullage_kernels.cpu.language.dots import add_dots
from ullage_kernels.cpu.language.pointers import Floats, Longs, as_ints, prefetch
from ullage_kernels.cpu.language.target import HAS_SMMLA, PANEL
from ullage_kernels.cpu.language.threads import ThreadPool, in_parallel, pool_size
from ullage_kernels.cpu.language.tiles import fma, full
from ullage_kernels.cpu.language.transfers import load_rows, store_rows

_BUFFER_BYTES = 512 * 2**20  # larger than the processor's caches
_STREAMS = 4
_LINE = 16
_CHAINS = 6
_DOT_DEPTH = 2 if HAS_SMMLA else 1
_STEPS = 10_000_000
_TRIALS = 10


class _Trial(NamedTuple):
    memory: Floats
    share: int  # floats that belong to each thread
    pool: Longs


def read_bytes_per_second(thread_count: int) -> float:
    """The best rate at which the threads together read main memory, in huge pages where there are any."""
    pages = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.float32).fill_(1)
    pool = ThreadPool(thread_count)
    # An odd number of lines, so that the streams do not compete for one set of a cache.
    stream_lines = (len(memory) // (thread_count * _STREAMS * _LINE) - 64) | 1
    trial = _Trial(memory.data_ptr(), stream_lines * _STREAMS * _LINE, pool.address)
    return thread_count * trial.share * memory.itemsize / _best_seconds(_read, trial)


def flops_per_second(thread_count: int) -> float:
    """The best rate of float32 multiply-adds in registers, each counted as two operations."""
    pool = ThreadPool(thread_count)
    memory = torch.ones(thread_count, _CHAINS * PANEL)
    trial = _Trial(memory.data_ptr(), _CHAINS * PANEL, pool.address)
    return 2 * memory.numel() * _STEPS / _best_seconds(_multiply_add, trial)


def int8_operations_per_second(thread_count: int) -> float:
    """The best rate of the dot products that 8-bit weights use, a multiply-add counted as two operations."""
    pool = ThreadPool(thread_count)
    memory = torch.ones(thread_count, (_CHAINS + _DOT_DEPTH) * PANEL)
    trial = _Trial(memory.data_ptr(), memory.shape[1], pool.address)
    return 2 * 4 * _DOT_DEPTH * thread_count * _CHAINS * PANEL * _STEPS / _best_seconds(_dot, trial)


def _best_seconds(kernel: Callable[..., Any], trial: _Trial) -> float:
    run, durations = compiled(kernel), []
    for _ in range(_TRIALS):
        start = time.perf_counter()
        run(trial)
        durations.append(time.perf_counter() - start)
    return min(durations)


def _read(job: _Trial) -> None:
    in_parallel(_read_share, job, pool_size(job.pool), job.pool)


@routine
def _read_share(job: _Trial, task: int, thread: int) -> None:
    memory, length = job.memory + task * job.share, job.share // _STREAMS
    sums = full(_STREAMS, _LINE, 0.0)
    for at in range(0, length, _LINE):
        for stream in range(_STREAMS):
            prefetch(memory + (stream * length + at + 16 * _LINE))
        sums = sums + load_rows(memory + at, length, _STREAMS, _LINE)
    store_rows(memory, _LINE, sums)


def _multiply_add(job: _Trial) -> None:
    in_parallel(_multiply_add_share, job, pool_size(job.pool), job.pool)


@routine
def _multiply_add_share(job: _Trial, task: int, thread: int) -> None:
    memory = job.memory + task * job.share
    sums = load_rows(memory, PANEL, _CHAINS, PANEL)
    for _ in range(_STEPS):
        sums = fma(sums, 0.5, 0.5)
    store_rows(memory, PANEL, sums)


def _dot(job: _Trial) -> None:
    in_parallel(_dot_share, job, pool_size(job.pool), job.pool)


@routine
def _dot_share(job: _Trial, task: int, thread: int) -> None:
    words = as_ints(job.memory + task * job.share)
    sums, weights = (
        load_rows(words, PANEL, _CHAINS, PANEL),
        load_rows(words + _CHAINS * PANEL, PANEL, _DOT_DEPTH, PANEL),
    )
    for step in range(_STEPS):  # x changes, or a compiler could multiply once where adding is a second step
        sums = add_dots(sums, words + (step & 1), 2, weights, 8)
    store_rows(words, PANEL, sums)
