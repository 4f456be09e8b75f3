"""Attention of a few queries to one segment of their context. Segments begin at fixed positions.

The result for each query is a summary: its highest score, its total weight, padding, and then its mix,
the weighted sum of values. This is the partial result of split-KV attention (flash decoding).

1. A score adds its products from the head's first element to its last.
2. A weight is 2**(score - highest). Position p is added to lane p % SPAN of the total.
3. Each element of the mix adds its weighted values from the first visible position to the last.

None of this depends on which queries share a tile. A value that a query cannot see is never multiplied,
not even by 0, as it may be NaN.
"""

import math
from typing import NamedTuple

from ullage_kernels.cpu.functions import exp2, soft_capped
from ullage_kernels.cpu.kv_cache import MAX_HEAD_SIZE, SPAN, PagedBatch, key_offset
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.gathers import gather_runs
from ullage_kernels.cpu.language.pointers import Floats, Longs, Stored, prefetch, stack_floats, stack_longs
from ullage_kernels.cpu.language.products import add_products
from ullage_kernels.cpu.language.specializing import with_constant
from ullage_kernels.cpu.language.target import LANES
from ullage_kernels.cpu.language.tiles import Tile, fma, full, lane_max, lane_sum, larger
from ullage_kernels.cpu.language.transfers import copy_transposed, load, load_rows, store, store_rows

SEGMENT = 256
TILE_ROWS = 6
HEADER = SPAN
ROW = HEADER + MAX_HEAD_SIZE + 64  # a latent's key ends with its rotated part
"""Floats from one query or summary to the next. A constant stride costs a tile's rows no registers."""

_RUNS = 4 if LANES == 16 else 1
"""Spans of keys, or slices of values, across a tile. Its sums take three quarters of the registers."""

_TILE_LANES = _RUNS * SPAN
_SCORE_ROW = SEGMENT + _TILE_LANES + SPAN
_TILE_SCORES = TILE_ROWS * _SCORE_ROW
_LOOKAHEAD = max(3, _RUNS)  # spans
_SPAN_LIST = 2 * SEGMENT // SPAN + _LOOKAHEAD + _RUNS


class Band(NamedTuple):
    """Consecutive tokens of a chunk, and one KV head. Its rows are those tokens' query heads."""

    token: int
    row_count: int
    group_size: int
    slot: int
    kv_head: int
    position: int
    window: int
    causal: bool
    chunk_end: int
    soft_cap: float  # in the scores' unit, powers of 2
    staged: int  # for latents, and else 0: elements from the keys to the values of the segment at hand


@inlined
def visible(band: Band, row: int) -> tuple[int, int]:
    """The first position that a row sees, and one past its last. Neither falls from row to row."""
    end = band.position + row // band.group_size + 1
    return max(0, end - band.window) if band.window else 0, end if band.causal else band.chunk_end


@routine
def stage_values(pages: PagedBatch, band: Band, start: int, end: int) -> None:
    """Lay out a segment's latents as values, once for all the tiles of a band."""
    for position in range(start, end, SPAN):
        keys = pages.keys + key_offset(pages, band.slot, band.kv_head, position)
        ahead = pages.keys + key_offset(pages, band.slot, band.kv_head, min(position + SPAN, end - 1))
        values = pages.keys + (band.staged + (position - start) * pages.value_size)
        for at in range(0, pages.value_size * SPAN, SPAN * SPAN):
            for line in range(SPAN):
                prefetch(ahead + (at + line * SPAN))
            copy_transposed(keys + at, values + at, SPAN)


@routine
def summarize(
    pages: PagedBatch,
    band: Band,
    first: int,
    start: int,
    following: tuple[int, int],
    queries: Floats,
    out: Floats,
) -> None:
    """Summarise the segment at position `start`, for the tile of rows from `first`.

    `following` is the KV head and the position whose keys this thread is likely to read next.
    """
    height, size = min(TILE_ROWS, band.row_count - first), pages.value_size
    for row in range(height):
        clear(out + row * ROW, size)
    begin, shared_end = visible(band, first)
    shared_begin, end = visible(band, first + height - 1)
    begin, end = max(begin, start) & -SPAN, min(end, start + SEGMENT)
    if begin >= end:
        return
    # Every row sees the whole spans between these two.
    shared_begin = (max(shared_begin, start) + SPAN - 1) & -SPAN
    shared_end = max(shared_begin, min(shared_end, end) & -SPAN)

    # The spans in the order of reading: keys, values, and for the prefetcher the next tile's first keys.
    spans, count = stack_longs(_SPAN_LIST), (end - begin + SPAN - 1) // SPAN
    for index in range(count):
        position = begin + index * SPAN
        spans[index] = key_offset(pages, band.slot, band.kv_head, position)
        spans[count + index] = (
            band.staged + (position - start) * size if band.staged else spans[index] + pages.value_offset
        )
    for index in range(_LOOKAHEAD + _RUNS):
        position = min(following[1] + index * SPAN, band.chunk_end - 1)
        spans[2 * count + index] = key_offset(pages, band.slot, following[0], position)
    values = spans + (count - begin // SPAN)  # indexed by position // SPAN
    scores = stack_floats(_TILE_SCORES) + -start  # indexed by position

    with_constant(
        _score, height, TILE_ROWS, (pages.keys, spans, count, pages.head_size, queries, scores + begin)
    )
    for row in range(height):
        row_begin, row_end = visible(band, first + row)
        row_begin, row_end = max(row_begin, start), min(row_end, end)
        weights, summary = scores + row * _SCORE_ROW, out + row * ROW
        if row_begin < row_end:
            _exponentiate(weights, row_begin, row_end, band.soft_cap, summary)
        if row_begin < shared_begin:
            _add_values_to_row(
                pages.keys, values, row_begin, min(shared_begin, row_end), size, weights, summary
            )
    with_constant(
        _add_values, height, TILE_ROWS, (pages.keys, values, shared_begin, shared_end, size, scores, out)
    )
    if shared_end < end:
        for row in range(height):
            row_end, weights = min(visible(band, first + row)[1], end), scores + row * _SCORE_ROW
            _add_values_to_row(pages.keys, values, shared_end, row_end, size, weights, out + row * ROW)


@routine
def _score(
    height: int, cache: Stored, spans: Longs, count: int, size: int, queries: Floats, out: Floats
) -> None:
    for index in range(0, count, _RUNS):
        sums = full(height, _TILE_LANES, 0.0)
        for pair in range(size // 2):
            for run in range(_RUNS):
                prefetch(cache + (spans[index + _LOOKAHEAD + run] + pair * 2 * SPAN))
            keys, factors = cache + pair * 2 * SPAN, queries + 2 * pair
            even = gather_runs(keys, spans + index, count - index, _RUNS, SPAN)
            sums = add_products(sums, factors, ROW, even)
            odd = gather_runs(keys + SPAN, spans + index, count - index, _RUNS, SPAN)
            sums = add_products(sums, factors + 1, ROW, odd)
        store_rows(out + index * SPAN, _SCORE_ROW, sums)


@routine
def _exponentiate(scores: Floats, begin: int, end: int, soft_cap: float, summary: Floats) -> None:
    """Replace the scores from `begin` to `end` by weights."""
    first = begin & -SPAN
    if soft_cap:
        for position in range(first, end, SPAN):
            store(scores + position, soft_capped(load(scores + position, SPAN), soft_cap))
    for position in range(first, begin):
        scores[position] = -math.inf
    for position in range(end, (end + SPAN - 1) & -SPAN):
        scores[position] = -math.inf
    highs, totals = full(1, SPAN, -math.inf), full(1, SPAN, 0.0)
    for position in range(first, end, SPAN):
        highs = larger(load(scores + position, SPAN), highs)
    highest = lane_max(highs)
    for position in range(first, end, SPAN):
        weights = exp2(load(scores + position, SPAN) - highest)
        store(scores + position, weights)
        totals = totals + weights
    summary[0], summary[1] = highest, lane_sum(totals)


@routine
def _add_values(
    height: int, cache: Stored, spans: Longs, begin: int, end: int, size: int, weights: Floats, out: Floats
) -> None:
    """Add the weighted values of whole spans to a tile's mixes."""
    for start in range(begin // SPAN, end // SPAN, _RUNS):
        for at in range(0, size, _TILE_LANES):
            sums, slice_count = load_rows(out + (HEADER + at), ROW, height, _TILE_LANES), (size - at) // SPAN
            for span in range(start, min(start + _RUNS, end // SPAN)):
                values, ahead = (
                    cache + (spans[span] + at * SPAN),
                    cache + (spans[span + _LOOKAHEAD] + at * SPAN),
                )
                factors = weights + span * SPAN
                for _ in range(SPAN // 2):
                    for run in range(_RUNS):
                        prefetch(ahead + run * 2 * SPAN)
                    sums = add_products(sums, factors, _SCORE_ROW, _load_slices(values, slice_count))
                    sums = add_products(
                        sums, factors + 1, _SCORE_ROW, _load_slices(values + SPAN, slice_count)
                    )
                    values, ahead, factors = values + 2 * SPAN, ahead + _RUNS * 2 * SPAN, factors + 2
            store_rows(out + (HEADER + at), ROW, sums)


@routine
def _add_values_to_row(
    cache: Stored, spans: Longs, begin: int, end: int, size: int, weights: Floats, summary: Floats
) -> None:
    """Add the weighted values of any positions to one row's mix."""
    for start in range(begin & -SPAN, end, SPAN):
        values = cache + spans[start // SPAN]
        for at in range(0, size, _TILE_LANES):
            sums = load(summary + (HEADER + at), _TILE_LANES)
            for position in range(max(begin, start), min(end, start + SPAN)):
                row = _load_slices(values + (at + position - start) * SPAN, (size - at) // SPAN)
                sums = fma(row, weights[position], sums)
            store(summary + (HEADER + at), sums)


@inlined
def _load_slices(values: Stored, count: int) -> Tile:
    """A tile's width of one position's values. Lanes past `count` slices end in a summary's padding."""
    slices = stack_longs(_RUNS)
    for run in range(_RUNS):
        slices[run] = run * SPAN * SPAN
    return gather_runs(values, slices, count, _RUNS, SPAN)


@routine
def clear(summary: Floats, value_size: int) -> None:
    store(summary, full(1, HEADER, 0.0))
    for at in range(0, value_size, _TILE_LANES):
        store(summary + (HEADER + at), full(1, _TILE_LANES, 0.0))
    summary[0] = -math.inf


@routine
def merge(merged: Floats, summary: Floats, value_size: int) -> None:
    """Extend `merged`, which summarises the segments so far, by the next."""
    if summary[1] == 0:  # the row sees nothing of this segment
        return
    highest = max(merged[0], summary[0])
    kept, added = exp2(full(1, SPAN, merged[0] - highest)), exp2(full(1, SPAN, summary[0] - highest))
    for at in range(0, HEADER + value_size, SPAN):
        store(merged + at, fma(load(merged + at, SPAN), kept, load(summary + at, SPAN) * added))
    merged[0] = highest
