"""The product with a float matrix: which tile is computed when. The order of each sum is in `float_tiles`."""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Stored, stack_floats
from ullage_kernels.cpu.language.specializing import with_constant
from ullage_kernels.cpu.language.target import LANES, PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.products.epilogue import write_outputs
from ullage_kernels.cpu.products.float_tiles import gemm_tile, gemv_tile
from ullage_kernels.cpu.products.shares import Product, Share, part_count, share_of

# Two registers of sums a row, which leaves just enough for the operands: AVX2 has 16, and AVX-512 has 32.
_TILE_ROWS = 12 if LANES == 16 else 6
_TILE_SIZE = _TILE_ROWS * PANEL
_STREAMS = 4
_BLOCK_ELEMENTS = 64 * 1024  # of x, which stay in the second cache while the panels pass
_FEWEST_BLOCK_TOKENS = 48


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
    sums, columns = stack_floats(_TILE_SIZE), product.columns
    if token_count == 1:  # bound by memory, which one core reads faster in several streams
        x, gap = product.x + first_token * columns, -((begin - end) // _STREAMS)
        for panel in range(begin, begin + gap):
            count, weights = -((panel - end) // gap), values + panel * columns * PANEL
            with_constant(gemv_tile, count, _STREAMS, (x, columns, weights, gap, sums))
            for row in range(count):
                write_outputs(product, matrix, panel + row * gap, first_token, 1, sums + row * PANEL)
        return

    block_count = -(-token_count // max(_FEWEST_BLOCK_TOKENS, _BLOCK_ELEMENTS // columns))
    for block in range(block_count):
        first = first_token + token_count * block // block_count
        stop = first_token + token_count * (block + 1) // block_count
        tile_count = -((first - stop) // _TILE_ROWS)
        prefetch_step = -(-PANEL // tile_count)  # each tile prefetches its share of the next panel
        for panel in range(begin, end):
            token, weights = first, values + panel * columns * PANEL
            for index in range(tile_count):
                count = (stop - token) // (tile_count - index)
                prefetched = weights + (PANEL + index * prefetch_step) * columns
                arguments = product.x + token * columns, columns, weights, prefetched, prefetch_step, sums
                with_constant(gemm_tile, count, _TILE_ROWS, arguments)
                write_outputs(product, matrix, panel, token, count, sums)
                token += count
