"""The product with a float matrix: which tile is computed when. The order of each sum is in `float_tiles`."""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Stored, stack_floats
from ullage_kernels.cpu.language.specializing import constant, with_constant
from ullage_kernels.cpu.language.target import LANES, PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.products.epilogue import write_outputs
from ullage_kernels.cpu.products.float_tiles import TileOperands, gemm_tile, gemv_tile
from ullage_kernels.cpu.products.shares import Product, Share, part_count, share_of

# AVX-512 has the registers for tiles of two panels, which load the least for each product.
_PAIRED = LANES == 16
_PAIR_ROWS = 6
_TILE_ROWS = 8 if _PAIRED else 6
_BLOCK_ELEMENTS = 64 * 1024  # of x, which stay in the second cache while the panels pass
_FEWEST_BLOCK_TOKENS = 72 if _PAIRED else 48
_MOST_BLOCK_TOKENS = 132
_BLOCK_SUMS = _MOST_BLOCK_TOKENS * 2 * PANEL
# Columns in a stage. One tile of tokens waits for memory, and does best if it prefetches only a little ahead.
_SHORT_STAGE, _LONG_STAGE = (256, 1024) if _PAIRED else (2048, 2048)
_STREAMS = 4
_STREAM_SUMS = _STREAMS * PANEL


class FloatJob(NamedTuple):
    product: Product
    values: Stored


def multiply_floats(job: FloatJob) -> None:
    parts = part_count(job.product)
    in_parallel(_multiply_part, (job, parts), parts, job.product.pool)


@routine
def _multiply_part(work: tuple[FloatJob, int], part: int, thread: int) -> None:
    job, parts = work
    for matrix in range(job.product.matrix_count):
        share = share_of(job.product, matrix, part, parts)
        if share.begin < share.end:
            _multiply_share(job.product, job.values, share)


@routine
def _multiply_share(product: Product, values: Stored, share: Share) -> None:
    matrix, first_token, token_count, begin, end = share
    if token_count == 1:
        _multiply_token(product, values, share)
        return
    block_tokens = min(max(_BLOCK_ELEMENTS // product.columns, _FEWEST_BLOCK_TOKENS), _MOST_BLOCK_TOKENS)
    block_count = -(-token_count // block_tokens)
    for block in range(block_count):
        first = first_token + token_count * block // block_count
        count = first_token + token_count * (block + 1) // block_count - first
        width = 2 if _PAIRED and count > 2 * _TILE_ROWS else 1
        for panel in range(begin, end, width):
            _multiply_block(product, values, Share(matrix, first, count, panel, min(panel + width, end)))


@routine
def _multiply_token(product: Product, values: Stored, share: Share) -> None:
    """This is bound by memory, which one core reads faster in several streams."""
    matrix, token, _, begin, end = share
    sums, columns = stack_floats(_STREAM_SUMS), product.columns
    x, gap = product.x + token * columns, -((begin - end) // _STREAMS)
    for panel in range(begin, begin + gap):
        count, weights = -((panel - end) // gap), values + panel * columns * PANEL
        with_constant(gemv_tile, count, _STREAMS, (x, columns, weights, gap, sums))
        for row in range(count):
            write_outputs(product, matrix, panel + row * gap, token, 1, sums + row * PANEL)


@routine
def _multiply_block(product: Product, values: Stored, block: Share) -> None:
    """The panels of one tile, in stages of columns whose weights stay in a cache while all the tokens pass.

    Each tile prefetches its share of the next stage.
    """
    matrix, first_token, token_count, panel, end = block
    kept, columns, width = stack_floats(_BLOCK_SUMS), product.columns, end - panel
    tile_count = -(-token_count // (_PAIR_ROWS if width == 2 else _TILE_ROWS))
    stage_count = -(-columns // (_SHORT_STAGE if tile_count == 1 else _LONG_STAGE))
    step = -(-PANEL // tile_count)
    for stage in range(stage_count):
        column, stop = columns * stage // stage_count, columns * (stage + 1) // stage_count
        weights, token = values + (panel * columns + column) * PANEL, first_token
        following = values + (panel * columns + stop if stop < columns else end * columns) * PANEL
        for index in range(tile_count):
            count = (first_token + token_count - token) // (tile_count - index)
            sums = kept + ((token - first_token) * width * PANEL if stage_count > 1 else 0)
            x, ahead = product.x + (token * columns + column), following + index * step * (stop - column)
            operands = TileOperands(x, weights, columns, stop - column, ahead, step, stage > 0, sums)
            if _PAIRED and width == 2:
                with_constant(gemm_tile, count, _PAIR_ROWS, (constant(2), operands))
            else:
                with_constant(gemm_tile, count, _TILE_ROWS, (constant(1), operands))
            if stop == columns:
                for each in range(width):
                    write_outputs(product, matrix, panel + each, token, count, sums + each * count * PANEL)
            token += count
