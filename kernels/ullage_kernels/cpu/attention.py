"""Paged attention, for chunks and decodes alike.

The context is cut into segments at fixed positions. For one query and one segment:

1. a score adds its products from the head's first element to its last;
2. the weights are exp(score - the segment's highest), and position p is added to lane p % SPAN of their total;
3. each element of the mix adds its weighted values from the first visible position to the last.

The segments' summaries are then merged in order. None of this depends on which queries share a tile, or on
which thread takes a segment. A value that a query cannot see is never multiplied, as it may be NaN.

A task is a band of a chunk's tokens and one KV head. Its rows are those tokens' query heads.
"""

import math
from typing import NamedTuple

from ullage_kernels.cpu.caching import SPAN, Pages, key_span, qkv_head
from ullage_kernels.cpu.functions import exp
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, prefetch, stack_floats
from ullage_kernels.cpu.language.products import add_products
from ullage_kernels.cpu.language.specializing import with_constant
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.tiles import fma, full, lane_max, lane_sum, larger
from ullage_kernels.cpu.language.transfers import load, load_rows, store, store_rows

SEGMENT = 256
BAND_ROWS = 48
SUMMARY_HEADER = SPAN  # a summary is the highest score, the total weight, padding, and then the mix
SPLIT_TOKENS = 4  # up to this many tokens have too few bands, so each segment is a task of its own
_TILE_ROWS = 6
_TILE_SCORES = _TILE_ROWS * SEGMENT
_TILE_SUMMARIES = _TILE_ROWS * (SUMMARY_HEADER + 256)


class Attending(NamedTuple):
    pages: Pages
    out: Floats
    chunk_starts: Ints
    chunk_count: int
    scale: float
    window: int
    causal: bool
    bands: Ints  # scratch [tokens, 3]: first token, token count, last position of the chunk
    workspace: Floats  # scratch [threads, 2, band rows, summary]: queries, then merged summaries
    summaries: Floats  # scratch [segments, tokens, heads, summary], for a batch that is split
    thread_count: int


class _Band(NamedTuple):
    token: int
    row_count: int
    group_size: int
    slot: int
    kv_head: int
    position: int
    chunk_end: int


def attend(job: Attending) -> None:
    pages = job.pages
    band_tokens = max(1, BAND_ROWS * pages.kv_head_count // pages.head_count)
    band_count = context = 0
    for chunk in range(job.chunk_count):
        start, end = job.chunk_starts[chunk], job.chunk_starts[chunk + 1]
        for token in range(start, end, band_tokens):
            band = job.bands + 3 * band_count
            band[0], band[1], band[2] = token, min(band_tokens, end - token), pages.positions[end - 1] + 1
            band_count, context = band_count + 1, max(context, band[2])
    task_count = band_count * pages.kv_head_count
    if pages.token_count > SPLIT_TOKENS:
        in_parallel(_attend_band, (job, task_count), task_count, job.thread_count)
        return
    in_parallel(_summarize_segment, (job, task_count), task_count * -(-context // SEGMENT), job.thread_count)
    for task in range(task_count):
        _merge_segments(job, _band(job, task, task_count))


@inlined
def _band(job: Attending, task: int, task_count: int) -> _Band:
    """The last bands come first: they see the most, and threads finish together if short tasks come last."""
    pages, group_size = job.pages, job.pages.head_count // job.pages.kv_head_count
    band_count = task_count // pages.kv_head_count
    entry = job.bands + 3 * (band_count - 1 - task % band_count)
    token = entry[0] + 0
    slot, position = pages.slots[token] + 0, pages.positions[token] + 0
    return _Band(token, entry[1] * group_size, group_size, slot, task // band_count, position, entry[2] + 0)


@inlined
def _visible(job: Attending, band: _Band, row: int) -> tuple[int, int]:
    """The first position that a row sees, and one past its last. Neither falls from row to row."""
    position = band.position + row // band.group_size
    begin = max(0, position + 1 - job.window) if job.window else 0
    return begin, position + 1 if job.causal else band.chunk_end


@inlined
def _head(band: _Band, row: int) -> tuple[int, int]:
    """The token and the query head of a row."""
    return band.token + row // band.group_size, band.kv_head * band.group_size + row % band.group_size


@routine
def _queries(job: Attending, band: _Band, thread: int) -> Floats:
    """Copy the band's scaled queries, end to end, to the thread's workspace."""
    size = job.pages.head_size
    queries = job.workspace + thread * 2 * max(BAND_ROWS, band.group_size) * (SUMMARY_HEADER + size)
    for row in range(band.row_count):
        token, head = _head(band, row)
        for at in range(0, size, SPAN):
            store(queries + (row * size + at), load(qkv_head(job.pages, token, head) + at, SPAN) * job.scale)
    return queries


@routine
def _attend_band(work: tuple[Attending, int], task: int, thread: int) -> None:
    job, band = work[0], _band(work[0], task, work[1])
    width = SUMMARY_HEADER + job.pages.head_size
    queries, summaries = _queries(job, band, thread), stack_floats(_TILE_SUMMARIES)
    merged = queries + band.row_count * width
    for row in range(band.row_count):
        _clear(merged + row * width, width)
    begin, end = _visible(job, band, 0)[0], _visible(job, band, band.row_count - 1)[1]
    for start in range(begin - begin % SEGMENT, end, SEGMENT):
        for first in range(0, band.row_count, _TILE_ROWS):
            _summarize(job, band, first, start, queries, summaries)
            for row in range(first, min(first + _TILE_ROWS, band.row_count)):
                _merge(merged + row * width, summaries + (row - first) * width, width)
    for row in range(band.row_count):
        _write(job, band, row, merged + row * width)


@inlined
def _split_summaries(job: Attending, band: _Band, segment: int) -> Floats:
    pages = job.pages
    rows_before = (
        segment * pages.token_count + band.token
    ) * pages.head_count + band.kv_head * band.row_count
    return job.summaries + rows_before * (SUMMARY_HEADER + pages.head_size)


@routine
def _summarize_segment(work: tuple[Attending, int], task: int, thread: int) -> None:
    job, band, segment = work[0], _band(work[0], task % work[1], work[1]), task // work[1]
    queries, summaries = _queries(job, band, thread), _split_summaries(job, band, segment)
    for first in range(0, band.row_count, _TILE_ROWS):
        out = summaries + first * (SUMMARY_HEADER + job.pages.head_size)
        _summarize(job, band, first, segment * SEGMENT, queries, out)


@routine
def _merge_segments(job: Attending, band: _Band) -> None:
    width = SUMMARY_HEADER + job.pages.head_size
    for row in range(band.row_count):
        _clear(job.workspace, width)
        for segment in range(-(-band.chunk_end // SEGMENT)):
            _merge(job.workspace, _split_summaries(job, band, segment) + row * width, width)
        _write(job, band, row, job.workspace)


@routine
def _summarize(job: Attending, band: _Band, first: int, start: int, queries: Floats, out: Floats) -> None:
    """Summarise the segment at position `start` for the tile of rows from `first`."""
    pages, height, width = (
        job.pages,
        min(_TILE_ROWS, band.row_count - first),
        SUMMARY_HEADER + job.pages.head_size,
    )
    for row in range(height):
        _clear(out + row * width, width)
    begin, shared_end = _visible(job, band, first)
    shared_begin, end = _visible(job, band, first + height - 1)
    begin, end = max(begin, start) // SPAN * SPAN, min(end, start + SEGMENT)
    shared_begin, shared_end = max(shared_begin, start), min(shared_end, end)
    shared_end = max(shared_begin, shared_end)
    if begin >= end:
        return
    scores = stack_floats(_TILE_SCORES) + -start  # indexed by position
    with_constant(
        _score, height, _TILE_ROWS, (pages, band, begin, end, queries + first * pages.head_size, scores)
    )
    for row in range(height):
        row_begin, row_end = _visible(job, band, first + row)
        row_begin, row_end = max(row_begin, start), min(row_end, end)
        weights, summary = scores + row * SEGMENT, out + row * width
        if row_begin < row_end:
            _weigh(weights, row_begin, row_end, summary)
        if row_begin < shared_begin:
            with_constant(_mix, 1, 1, (pages, band, row_begin, min(shared_begin, row_end), weights, summary))
    with_constant(_mix, height, _TILE_ROWS, (pages, band, shared_begin, shared_end, scores, out))
    if shared_end < end:
        for row in range(height):
            row_end = min(_visible(job, band, first + row)[1], end)
            with_constant(
                _mix, 1, 1, (pages, band, shared_end, row_end, scores + row * SEGMENT, out + row * width)
            )


@routine
def _score(
    height: int, pages: Pages, band: _Band, begin: int, end: int, queries: Floats, out: Floats
) -> None:
    for position in range(begin, end, SPAN):
        keys = key_span(pages, band.slot, band.kv_head, position)
        sums = full(height, SPAN, 0.0)
        for at in range(pages.head_size):
            prefetch(keys + (pages.value_offset + at * SPAN))
            sums = add_products(sums, queries + at, pages.head_size, load(keys + at * SPAN, SPAN))
        store_rows(out + position, SEGMENT, sums)


@routine
def _weigh(scores: Floats, begin: int, end: int, summary: Floats) -> None:
    """Replace the scores from `begin` to `end` by weights."""
    first = begin // SPAN * SPAN
    for position in range(first, begin):
        scores[position] = -math.inf
    for position in range(end, -(-end // SPAN) * SPAN):
        scores[position] = -math.inf
    highs, totals = full(1, SPAN, -math.inf), full(1, SPAN, 0.0)
    for position in range(first, end, SPAN):
        highs = larger(load(scores + position, SPAN), highs)
    highest = lane_max(highs)
    for position in range(first, end, SPAN):
        weights = exp(load(scores + position, SPAN) - highest)
        store(scores + position, weights)
        totals = totals + weights
    summary[0], summary[1] = highest, lane_sum(totals)


@routine
def _mix(height: int, pages: Pages, band: _Band, begin: int, end: int, weights: Floats, out: Floats) -> None:
    """Add the weighted values from `begin` to `end` to the mixes of the summaries at `out`."""
    width = SUMMARY_HEADER + pages.head_size
    for at in range(0, pages.head_size, SPAN):
        sums = load_rows(out + (SUMMARY_HEADER + at), width, height, SPAN)
        for start in range(begin // SPAN * SPAN, end, SPAN):
            values = key_span(pages, band.slot, band.kv_head, start) + (
                pages.value_offset + (at - start) * SPAN
            )
            for position in range(max(begin, start), min(end, start + SPAN)):
                sums = add_products(sums, weights + position, SEGMENT, load(values + position * SPAN, SPAN))
        store_rows(out + (SUMMARY_HEADER + at), width, sums)


@inlined
def _clear(summary: Floats, width: int) -> None:
    for at in range(0, width, SPAN):
        store(summary + at, full(1, SPAN, 0.0))
    summary[0] = -math.inf


@routine
def _merge(merged: Floats, summary: Floats, width: int) -> None:
    if summary[1] == 0:  # the row sees nothing of this segment
        return
    if summary[0] > merged[0]:
        kept, added = math.exp(merged[0] - summary[0]), 1.0
        merged[0] = summary[0]
    else:
        kept, added = 1.0, math.exp(summary[0] - merged[0])
    merged[1] = merged[1] * kept + summary[1] * added
    for at in range(SUMMARY_HEADER, width, SPAN):
        store(merged + at, fma(load(merged + at, SPAN), kept, load(summary + at, SPAN) * added))


@routine
def _write(job: Attending, band: _Band, row: int, merged: Floats) -> None:
    token, head = _head(band, row)
    out = job.out + (token * job.pages.head_count + head) * job.pages.head_size
    for at in range(0, job.pages.head_size, SPAN):
        store(out + at, load(merged + (SUMMARY_HEADER + at), SPAN) / merged[1])
