"""Paged attention, for chunks and decodes alike.

A query's summaries of its context's segments (see `segments`) are merged in order of position. A task is
usually a band of queries, or those of a few neighbouring KV heads, and merges as it goes. A few tokens make
too few bands to keep the threads busy, so each segment is then a task, and the same merges follow at the end.
"""

from typing import NamedTuple

from ullage_kernels.cpu.functions import LOG2_E
from ullage_kernels.cpu.kv_cache import SPAN, PagedBatch
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, prefetch, stack_floats
from ullage_kernels.cpu.language.threads import in_parallel, pool_size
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
    split_count = -(-context // SEGMENT) if pages.token_count <= SPLIT_TOKENS else 1
    # A short band is mostly a wait for memory, unless its thread prefetches it during the head before.
    short = context <= SEGMENT or entry_count == pages.token_count
    part_count = min(2 * pool_size(job.pool), pages.kv_head_count) if short else pages.kv_head_count
    work = job, entry_count, part_count, split_count > 1
    in_parallel(_attend_heads, work, entry_count * part_count * split_count, job.pool)
    if split_count > 1:
        for entry_index in range(entry_count):
            for kv_head in range(pages.kv_head_count):
                _merge_split(job, _band(job, entry_index, kv_head, 0))


@inlined
def _band(job: AttentionJob, entry_index: int, kv_head: int, thread: int) -> Band:
    pages, group_size = job.pages, job.pages.head_count // job.pages.kv_head_count
    entry = job.bands + 3 * entry_index
    return Band(
        entry[0],
        entry[1] * group_size,
        group_size,
        pages.slots[entry[0]],
        kv_head,
        pages.positions[entry[0]],
        job.window,
        job.causal,
        entry[2],
        job.soft_cap * LOG2_E,
        pages.value_offset + thread * SEGMENT * pages.value_size if job.query_tails else 0,
    )


@routine
def _attend_heads(work: tuple[AttentionJob, int, int, bool], task: int, thread: int) -> None:
    """The last tokens come first: they see the most, and threads finish together if short tasks come last."""
    job, entry_count, part_count, split = work
    segment, part = divmod(task // entry_count, part_count)
    kv_head_count, entry_index = job.pages.kv_head_count, entry_count - 1 - task % entry_count
    for kv_head in range(kv_head_count * part // part_count, kv_head_count * (part + 1) // part_count):
        _attend_band(job, _band(job, entry_index, kv_head, thread), split, segment, thread)


@routine
def _attend_band(job: AttentionJob, band: Band, split: bool, segment: int, thread: int) -> None:
    pages, size = job.pages, job.pages.value_size
    queries = job.workspace + thread * 2 * max(BAND_ROWS, band.group_size) * ROW
    merged = queries + band.row_count * ROW
    begin, end = visible(band, 0)[0] & -SEGMENT, visible(band, band.row_count - 1)[1]
    if split:
        begin = segment * SEGMENT
    summaries = stack_floats(_TILE_FLOATS)
    for start in range(begin, begin + 1 if split else end, SEGMENT):
        if band.staged:
            stage_values(pages, band, start, min(start + SEGMENT, end))
        for first in range(0, band.row_count, TILE_ROWS):
            rows, following = range(first, min(first + TILE_ROWS, band.row_count)), (band.kv_head, start)
            if start == begin:
                for row in rows:
                    _begin_row(job, band, row, queries + row * ROW, merged + row * ROW)
            if first + TILE_ROWS >= band.row_count:
                is_last = split or start + SEGMENT >= end
                following = (band.kv_head + 1, begin) if is_last else (band.kv_head, start + SEGMENT)
            summarize(pages, band, first, start, following, queries + first * ROW, summaries)
            for row in rows:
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
def _begin_row(job: AttentionJob, band: Band, row: int, scaled: Floats, merged: Floats) -> None:
    """Rows lie far apart, so this also prefetches its output, and a query of the next tile or head."""
    pages, size = job.pages, job.pages.value_size
    token, head = _head(band, row)
    index = _index(job, token, head, job.heads_per_token)
    query, tail = job.queries + index * size, job.query_tails + (index * (pages.head_size - size) - size)
    for at in range(0, pages.head_size, SPAN):
        store(scaled + at, load((query if at < size else tail) + at, SPAN) * (job.scale * LOG2_E))
    _begin_merging(job, head, merged)

    out = job.out + _index(job, token, head, pages.head_count) * size
    if row + TILE_ROWS < band.row_count:
        token, head = _head(band, row + TILE_ROWS)
    else:
        token, head = _head(band, row % TILE_ROWS)
        head += band.group_size
    ahead = job.queries + _index(job, token, head, job.heads_per_token) * size
    for at in range(0, size, SPAN):
        prefetch(out + at)
        prefetch(ahead + at)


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
def _merge_split(job: AttentionJob, band: Band) -> None:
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
