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
from ullage_kernels.cpu.kv_cache import MAX_HEAD_SIZE, SPAN, PagedBatch, key_span
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Stored, prefetch, stack_floats
from ullage_kernels.cpu.language.products import add_products
from ullage_kernels.cpu.language.specializing import with_constant
from ullage_kernels.cpu.language.tiles import fma, full, lane_max, lane_sum, larger
from ullage_kernels.cpu.language.transfers import copy_transposed, load, load_rows, store, store_rows

SEGMENT = 256
TILE_ROWS = 6
HEADER = SPAN
ROW = HEADER + MAX_HEAD_SIZE + 64  # a latent's key ends with its rotated part
"""Floats from one query or summary to the next. A constant stride costs a tile's rows no registers."""

_SCORE_ROW = SEGMENT + SPAN
_TILE_SCORES = TILE_ROWS * _SCORE_ROW
_LOOKAHEAD = 3 * SPAN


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
    staged: Stored  # for latents: the values of the segment at hand


class _KeyRange(NamedTuple):
    """The positions that a tile reads, from the start of a span."""

    slot: int
    kv_head: int
    begin: int
    end: int
    staged: Stored


@inlined
def visible(band: Band, row: int) -> tuple[int, int]:
    """The first position that a row sees, and one past its last. Neither falls from row to row."""
    end = band.position + row // band.group_size + 1
    return max(0, end - band.window) if band.window else 0, end if band.causal else band.chunk_end


@routine
def stage_values(pages: PagedBatch, band: Band, start: int, end: int) -> None:
    """Lay out a segment's latents as values, once for all the tiles of a band."""
    for position in range(start, end, SPAN):
        keys = key_span(pages, band.slot, band.kv_head, position)
        ahead = key_span(pages, band.slot, band.kv_head, min(position + SPAN, end - 1))
        values = band.staged + (position - start) * pages.value_size
        for at in range(0, pages.value_size * SPAN, SPAN * SPAN):
            for line in range(SPAN):
                prefetch(ahead + (at + line * SPAN))
            copy_transposed(keys + at, values + at, SPAN)


@routine
def summarize(pages: PagedBatch, band: Band, first: int, start: int, queries: Floats, out: Floats) -> None:
    """Summarise the segment at position `start`, for the tile of rows from `first`."""
    height = min(TILE_ROWS, band.row_count - first)
    for row in range(height):
        clear(out + row * ROW, pages.value_size)
    begin, shared_end = visible(band, first)
    shared_begin, end = visible(band, first + height - 1)
    begin, end = max(begin, start) & -SPAN, min(end, start + SEGMENT)
    if begin >= end:
        return
    # Every row sees the whole spans between these two.
    shared_begin = (max(shared_begin, start) + SPAN - 1) & -SPAN
    shared_end = max(shared_begin, min(shared_end, end) & -SPAN)

    key_range = _KeyRange(band.slot, band.kv_head, begin, end, band.staged)
    scores = stack_floats(_TILE_SCORES) + -start  # indexed by position
    with_constant(_score, height, TILE_ROWS, (pages, key_range, queries, scores))
    for row in range(height):
        row_begin, row_end = visible(band, first + row)
        row_begin, row_end = max(row_begin, start), min(row_end, end)
        weights, summary = scores + row * _SCORE_ROW, out + row * ROW
        if row_begin < row_end:
            _exponentiate(weights, row_begin, row_end, band.soft_cap, summary)
        if row_begin < shared_begin:
            _add_values_to_row(pages, key_range, row_begin, min(shared_begin, row_end), weights, summary)
    with_constant(_add_values, height, TILE_ROWS, (pages, key_range, shared_begin, shared_end, scores, out))
    if shared_end < end:
        for row in range(height):
            row_end = min(visible(band, first + row)[1], end)
            _add_values_to_row(
                pages, key_range, shared_end, row_end, scores + row * _SCORE_ROW, out + row * ROW
            )


@inlined
def _span(pages: PagedBatch, key_range: _KeyRange, position: int, of_values: bool) -> Stored:
    if of_values and key_range.staged:
        return key_range.staged + (position & (SEGMENT - SPAN)) * pages.value_size
    return key_span(pages, key_range.slot, key_range.kv_head, position) + of_values * pages.value_offset


@inlined
def _span_to_prefetch(pages: PagedBatch, key_range: _KeyRange, position: int, in_values: bool) -> Stored:
    """The span to prefetch. A tile reads its keys, then its values, and the next tile the same keys."""
    position += _LOOKAHEAD
    if position >= key_range.end:
        position = min(key_range.begin + position - key_range.end, key_range.end - 1)
        in_values = not in_values
    return _span(pages, key_range, position, in_values)


@routine
def _score(height: int, pages: PagedBatch, key_range: _KeyRange, queries: Floats, out: Floats) -> None:
    for position in range(key_range.begin, key_range.end, SPAN):
        keys = key_span(pages, key_range.slot, key_range.kv_head, position)
        ahead = _span_to_prefetch(pages, key_range, position, False)
        sums = full(height, SPAN, 0.0)
        for pair in range(pages.head_size // 2):
            prefetch(ahead + pair * 2 * SPAN)
            for step in range(2):
                at = 2 * pair + step
                sums = add_products(sums, queries + at, ROW, load(keys + at * SPAN, SPAN))
        store_rows(out + position, _SCORE_ROW, sums)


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
    height: int, pages: PagedBatch, key_range: _KeyRange, begin: int, end: int, weights: Floats, out: Floats
) -> None:
    """Add the weighted values of whole spans to a tile's mixes."""
    for position in range(begin, end, SPAN):
        values = _span(pages, key_range, position, True)
        ahead = _span_to_prefetch(pages, key_range, position, True)
        for at in range(0, pages.value_size, SPAN):
            sums = load_rows(out + (HEADER + at), ROW, height, SPAN)
            for pair in range(SPAN // 2):
                prefetch(ahead + (at + 2 * pair) * SPAN)
                for step in range(2):
                    lane = 2 * pair + step
                    row = load(values + (at + lane) * SPAN, SPAN)
                    sums = add_products(sums, weights + (position + lane), _SCORE_ROW, row)
            store_rows(out + (HEADER + at), ROW, sums)


@routine
def _add_values_to_row(
    pages: PagedBatch, key_range: _KeyRange, begin: int, end: int, weights: Floats, summary: Floats
) -> None:
    """Add the weighted values of any positions to one row's mix."""
    for start in range(begin & -SPAN, end, SPAN):
        values = _span(pages, key_range, start, True)
        for at in range(0, pages.value_size, SPAN):
            sums = load(summary + (HEADER + at), SPAN)
            for position in range(max(begin, start), min(end, start + SPAN)):
                sums = fma(load(values + (at + position - start) * SPAN, SPAN), weights[position], sums)
            store(summary + (HEADER + at), sums)


@inlined
def clear(summary: Floats, value_size: int) -> None:
    for at in range(0, HEADER + value_size, SPAN):
        store(summary + at, full(1, SPAN, 0.0))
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
