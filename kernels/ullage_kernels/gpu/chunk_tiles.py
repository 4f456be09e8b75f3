"""Cutting a batch's chunks into tiles, so that the grid depends on shapes alone.

Chunk c owns the tiles from c + its first row // the rows of a tile: enough, and at most one too many.
"""

import triton
import triton.language as tl

from ullage_kernels.operands import Batch

_SEARCH_WIDTH = tl.constexpr(256)


def tile_count(batch: Batch, rows_per_token: int, tile_rows: int) -> int:
    return len(batch.chunk_starts) - 1 + len(batch.slots) * rows_per_token // tile_rows


@triton.jit
def locate(
    tile: tl.tensor,
    chunk_starts: tl.tensor,
    chunk_count: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tuple:
    """The tile's chunk, and its index among that chunk's tiles."""
    chunk = tl.full((), -1, tl.int32)
    for first in range(0, chunk_count, _SEARCH_WIDTH):
        chunks = first + tl.arange(0, _SEARCH_WIDTH)
        first_rows = tl.load(chunk_starts + chunks, chunks < chunk_count, 0) * ROWS_PER_TOKEN
        chunk += tl.sum(((chunks < chunk_count) & (first_rows // TILE_ROWS + chunks <= tile)).to(tl.int32))
    return chunk, tile - (tl.load(chunk_starts + chunk) * ROWS_PER_TOKEN // TILE_ROWS + chunk)
