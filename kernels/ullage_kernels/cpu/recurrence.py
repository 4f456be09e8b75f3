"""The second half of a recurrence: takes each head's matrix through a chunk, a token at a time.

A matrix is kept as strips, `[value_size / STRIP, key_size, STRIP]`. No column depends on another, so a tile
of strips stays in the first cache while the whole chunk passes. One sweep of the tile updates it for a token,
and reads both that token's output and what the next token's key recalls. Both sums run from the first row
to the last. The first token's recall is the same sum, so where a chunk ends has no effect.
"""

from ullage_kernels.cpu.convolution import (
    STRIP,
    Chunk,
    RecurrenceJob,
    channel_count,
    chunk_at,
    convolved_head,
    fill_with_zeros,
    keep_last_inputs,
)
from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, prefetch
from ullage_kernels.cpu.language.specializing import as_number, with_constant
from ullage_kernels.cpu.language.target import LANES
from ullage_kernels.cpu.language.threads import in_parallel, pool_size
from ullage_kernels.cpu.language.tiles import fma, full
from ullage_kernels.cpu.language.transfers import load_rows, store_rows

_TILE_STRIPS = 2 if LANES == 16 else 1  # at least two registers a row, to hide the latency of the sums
_PARTS_PER_THREAD = 4


def recur(job: RecurrenceJob) -> None:
    part_count = _PARTS_PER_THREAD * pool_size(job.pool)
    in_parallel(_recur_part, (job, part_count), job.chunk_count * part_count, job.pool)


@routine
def _recur_part(work: tuple[RecurrenceJob, int], task: int, thread: int) -> None:
    """A part is a run of one chunk's tiles, which follow one another in memory."""
    job, part_count = work
    layer = job.layer
    chunk, part = chunk_at(job, task // part_count), task % part_count
    keep_last_inputs(job, chunk, part, part_count)
    matrices = chunk.state + (layer.tap_count - 1) * channel_count(layer)
    head_tiles = -(-layer.value_size // (_TILE_STRIPS * STRIP))
    tile_count = layer.head_count * head_tiles
    for index in range(tile_count * part // part_count, tile_count * (part + 1) // part_count):
        head, column = index // head_tiles, index % head_tiles * _TILE_STRIPS * STRIP
        tile = matrices + (head * layer.value_size + column) * layer.key_size
        count = min(_TILE_STRIPS, (layer.value_size - column) // STRIP)
        if chunk.is_first:
            fill_with_zeros(tile, count * STRIP * layer.key_size)
        with_constant(_recur_tile, count, _TILE_STRIPS, (job, chunk, head, column, tile))


@routine
def _recur_tile(count: int, job: RecurrenceJob, chunk: Chunk, head: int, column: int, tile: Floats) -> None:
    layer = job.layer
    key_head, stride = head // (layer.head_count // layer.key_head_count), layer.key_size * STRIP
    query = convolved_head(job, key_head, chunk.start)
    key = convolved_head(job, layer.key_head_count + key_head, chunk.start)
    values = convolved_head(job, 2 * layer.key_head_count + head, 0) + column
    recalled = full(count, STRIP, 0.0)
    if layer.is_delta:
        for row in range(layer.key_size):
            recalled = fma(load_rows(tile + row * STRIP, stride, count, STRIP), key[row], recalled)

    for token in range(chunk.start, chunk.end):
        gates = job.gates + 2 * (head * job.token_count + token)
        decay, value = gates[0], load_rows(values + token * layer.value_size, STRIP, count, STRIP)
        written = (value - recalled * decay if layer.is_delta else value) * gates[1]
        is_last = token + 1 == chunk.end
        next_key = key if is_last else key + layer.key_size
        ahead = tile + (as_number(count) * stride if is_last else 0)
        output = recalled = full(count, STRIP, 0.0)
        for row in range(layer.key_size):
            for strip in range(as_number(count)):
                prefetch(ahead + (strip * stride + row * STRIP))
            state = fma(load_rows(tile + row * STRIP, stride, count, STRIP), decay, written * key[row])
            output, recalled = fma(state, query[row], output), fma(state, next_key[row], recalled)
            store_rows(tile + row * STRIP, stride, state)
        if layer.skip:
            output = fma(value, layer.skip[head], output)
        store_rows(job.out + ((token * layer.head_count + head) * layer.value_size + column), STRIP, output)
        query, key = query + layer.key_size, next_key
