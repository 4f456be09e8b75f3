"""Paged attention, for chunks and decodes alike.

A query's summaries of its context's segments (see `segments`) are merged in order of position. A task is
usually a band of queries, which merges as it goes. A few tokens make too few bands to keep the threads busy,
so each segment is then a task, and the same merges follow at the end.
"""

from typing import NamedTuple

from ullage_kernels.cpu.functions import LOG2_E
from ullage_kernels.cpu.kv_cache import SPAN, PagedBatch
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, stack_floats
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.transfers import load, store
from ullage_kernels.cpu.segments import (
    HEADER,
    ROW,
    SEGMENT,
    TILE_ROWS,
    Band,
    clear,
    merge,
    stage_values,
    summarize,
    visible,
)

BAND_ROWS = 48
SPLIT_TOKENS = 4
_TILE_FLOATS = TILE_ROWS * ROW


class AttentionJob(NamedTuple):
    """Queries and outputs are `[tokens, heads, size]`, or for latents `[heads, tokens, size]`."""

    pages: PagedBatch
    queries: Floats
    heads_per_token: int  # in `queries`, where keys and values may follow
    query_tails: Floats  # present for latents: the elements past `value_size`
    out: Floats  # may be `queries`
    chunk_starts: Ints
    chunk_count: int
    scale: float
    window: int
    causal: bool
    soft_cap: float
    sinks: Floats  # may be absent
    bands: Ints  # scratch [tokens, 3]: first token, token count, end of the chunk's positions
    workspace: Floats  # scratch [threads, 2, band rows, ROW]: queries, then merged summaries
    summaries: Floats  # scratch [segments, SPLIT_TOKENS * heads, HEADER + value size]
    pool: Longs


def attend(job: AttentionJob) -> None:
    pages = job.pages
    band_tokens = max(1, BAND_ROWS * pages.kv_head_count // pages.head_count)
    entry_count = context = 0
    for chunk in range(job.chunk_count):
        start, end = job.chunk_starts[chunk], job.chunk_starts[chunk + 1]
        for token in range(start, end, band_tokens):
            entry = job.bands + 3 * entry_count
            entry[0], entry[1], entry[2] = token, min(band_tokens, end - token), pages.positions[end - 1] + 1
            entry_count, context = entry_count + 1, max(context, entry[2])
    band_count = entry_count * pages.kv_head_count
    split_count = -(-context // SEGMENT) if pages.token_count <= SPLIT_TOKENS else 1
    in_parallel(_attend_band, (job, band_count, split_count > 1), band_count * split_count, job.pool)
    if split_count > 1:
        for index in range(band_count):
            _merge_split(job, index, band_count)


@inlined
def _band(job: AttentionJob, index: int, band_count: int, thread: int) -> Band:
    """The last tokens come first: they see the most, and threads finish together if short tasks come last."""
    pages, group_size = job.pages, job.pages.head_count // job.pages.kv_head_count
    entry_count = band_count // pages.kv_head_count
    entry = job.bands + 3 * (entry_count - 1 - index % entry_count)
    return Band(
        entry[0],
        entry[1] * group_size,
        group_size,
        pages.slots[entry[0]],
        index // entry_count,
        pages.positions[entry[0]],
        job.window,
        job.causal,
        entry[2],
        job.soft_cap * LOG2_E,
        pages.value_offset + thread * SEGMENT * pages.value_size if job.query_tails else 0,
    )


@routine
def _attend_band(work: tuple[AttentionJob, int, bool], task: int, thread: int) -> None:
    job, band_count, split = work
    pages, band, size = job.pages, _band(job, task % band_count, band_count, thread), job.pages.value_size
    queries = job.workspace + thread * 2 * max(BAND_ROWS, band.group_size) * ROW
    merged = queries + band.row_count * ROW
    for row in range(band.row_count):
        token, head = _head(band, row)
        index = _index(job, token, head, job.heads_per_token)
        query, tail = job.queries + index * size, job.query_tails + (index * (pages.head_size - size) - size)
        for at in range(0, pages.head_size, SPAN):
            elements = load((query if at < size else tail) + at, SPAN)
            store(queries + (row * ROW + at), elements * (job.scale * LOG2_E))
        _begin_merging(job, head, merged + row * ROW)

    begin, end = visible(band, 0)[0] & -SEGMENT, visible(band, band.row_count - 1)[1]
    if split:
        begin = task // band_count * SEGMENT
    summaries = stack_floats(_TILE_FLOATS)
    for start in range(begin, begin + 1 if split else end, SEGMENT):
        if band.staged:
            stage_values(pages, band, start, min(start + SEGMENT, end))
        for first in range(0, band.row_count, TILE_ROWS):
            summarize(pages, band, first, start, queries + first * ROW, summaries)
            for row in range(first, min(first + TILE_ROWS, band.row_count)):
                summary = summaries + (row - first) * ROW
                if split:
                    kept = _split_summary(job, band, start // SEGMENT, row)
                    for at in range(0, HEADER + size, SPAN):
                        store(kept + at, load(summary + at, SPAN))
                else:
                    merge(merged + row * ROW, summary, size)
    if not split:
        for row in range(band.row_count):
            _write(job, band, row, merged + row * ROW)


@routine
def _begin_merging(job: AttentionJob, head: int, merged: Floats) -> None:
    """A sink is the summary of one more position, before all the others."""
    clear(merged, job.pages.value_size)
    if job.sinks:
        merged[0], merged[1] = job.sinks[head] * LOG2_E, 1.0


@inlined
def _split_summary(job: AttentionJob, band: Band, segment: int, row: int) -> Floats:
    first_row = (segment * job.pages.token_count + band.token) * job.pages.head_count
    return job.summaries + (first_row + band.kv_head * band.row_count + row) * (HEADER + job.pages.value_size)


@routine
def _merge_split(job: AttentionJob, index: int, band_count: int) -> None:
    band = _band(job, index, band_count, 0)
    for row in range(band.row_count):
        _begin_merging(job, _head(band, row)[1], job.workspace)
        for segment in range(-(-band.chunk_end // SEGMENT)):
            merge(job.workspace, _split_summary(job, band, segment, row), job.pages.value_size)
        _write(job, band, row, job.workspace)


@inlined
def _head(band: Band, row: int) -> tuple[int, int]:
    """The token and the query head of a row."""
    return band.token + row // band.group_size, band.kv_head * band.group_size + row % band.group_size


@inlined
def _index(job: AttentionJob, token: int, head: int, heads_per_token: int) -> int:
    return head * job.pages.token_count + token if job.query_tails else token * heads_per_token + head


@routine
def _write(job: AttentionJob, band: Band, row: int, merged: Floats) -> None:
    token, head = _head(band, row)
    out = job.out + _index(job, token, head, job.pages.head_count) * job.pages.value_size
    for at in range(0, job.pages.value_size, SPAN):
        store(out + at, load(merged + (HEADER + at), SPAN) / merged[1])
