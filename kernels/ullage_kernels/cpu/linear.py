"""x @ W.T for `[tokens, columns]` activations and a matrix in panels, with its bias and activation.

A product with a stack of matrices is grouped: each matrix has its own run of the rows of x.
This file decides which thread computes which tile, and when. The order of each sum is in `linear_tiles`.
"""

from typing import NamedTuple

from ullage_kernels.cpu.functions import CLAMPED_SWIGLU, ROUNDER, activated, clamped_up, magnitude
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Ints, Longs, stack_floats
from ullage_kernels.cpu.language.specializing import by_format, with_constant
from ullage_kernels.cpu.language.target import LANES, PANEL
from ullage_kernels.cpu.language.threads import in_parallel, pool_size
from ullage_kernels.cpu.language.tiles import bits_of, fma, full, lane_max, lane_sum, larger
from ullage_kernels.cpu.language.transfers import load, load_first, store, store_first
from ullage_kernels.cpu.linear_tiles import (
    Product,
    float_gemm_tile,
    float_gemv_tile,
    int8_gemm_tile,
    int8_gemv_tile,
    stored_columns,
)
from ullage_kernels.cpu.panels import GROUP_SIZE, HALF

# Two registers of sums a row, which leaves just enough for the operands: AVX2 has 16, and AVX-512 has 32.
_FLOAT_TILE_ROWS = 12 if LANES == 16 else 6
_INT8_TILE_ROWS = 6  # its integer sums take two more registers a row
_TILE_SIZE = _FLOAT_TILE_ROWS * PANEL
_STREAMS = 4
_BLOCK_ELEMENTS = 64 * 1024  # of x, which stay in the second cache while the panels pass
_FEWEST_BLOCK_TOKENS = 48
_QUANTIZED_PER_TASK = 32
_PRODUCTS_PER_TASK = 2**21  # below this, finer tasks lose more to cold starts than they gain in balance


class MultiplyJob(NamedTuple):
    product: Product
    matrix_count: int
    row_starts: Ints  # [matrices + 1]: each one's first row of x, then the row count. Absent for equal runs
    pool: Longs


def multiply(job: MultiplyJob) -> None:
    product = job.product
    if product.scales:
        in_parallel(_quantize_rows, product, -(-product.token_count // _QUANTIZED_PER_TASK), job.pool)
    threads = pool_size(job.pool)
    rounds = product.token_count * product.rows * product.columns // (threads * _PRODUCTS_PER_TASK)
    part_count = threads * min(max(rounds, 1), 6)
    in_parallel(_multiply_part, (job, part_count), part_count, job.pool)


@routine
def _quantize_rows(job: Product, task: int, thread: int) -> None:
    """Round rows of x to int16, each with the scale that takes its largest magnitude to 32767."""
    for token in range(task * _QUANTIZED_PER_TASK, min((task + 1) * _QUANTIZED_PER_TASK, job.token_count)):
        x, rounded = job.x + token * job.columns, job.x_int16 + token * stored_columns(job)
        highest, nan_check = full(1, GROUP_SIZE, 1e-30), full(1, GROUP_SIZE, 0.0)
        for at in range(0, job.columns, GROUP_SIZE):
            group = load_first(x + at, job.columns - at, GROUP_SIZE)
            highest, nan_check = larger(magnitude(group), highest), fma(group, 0.0, nan_check)
        scale = lane_max(highest) / 32767
        job.x_scales[token] = scale + lane_sum(nan_check)  # NaN unless the whole row is finite
        for at in range(0, job.columns, GROUP_SIZE):
            store(
                rounded + at,
                bits_of(fma(load_first(x + at, job.columns - at, GROUP_SIZE), 1 / scale, ROUNDER)),
            )


@routine
def _multiply_part(work: tuple[MultiplyJob, int], part: int, thread: int) -> None:
    """All the panels are cut into parts of equal work, where a panel counts once for each of its tokens."""
    job, part_count = work
    token_count, panel_count = job.product.token_count, -(-job.product.rows // PANEL)
    low = token_count * panel_count * part // part_count
    high = token_count * panel_count * (part + 1) // part_count
    equal_run = token_count // job.matrix_count
    for matrix in range(job.matrix_count):
        first = job.row_starts[matrix] if job.row_starts else matrix * equal_run
        count = job.row_starts[matrix + 1] - first if job.row_starts else equal_run
        if count:
            begin = max((low - first * panel_count) // count, 0)
            end = min((high - first * panel_count) // count, panel_count)
            if begin < end:
                _multiply_panels(_group(job.product, matrix, first, count), begin, end)


@inlined
def _group(stack: Product, matrix: int, first_token: int, token_count: int) -> Product:
    """The product of some tokens with one matrix of a stack."""
    columns, first_panel = stored_columns(stack), matrix * -(-stack.rows // PANEL)
    return Product(
        stack.x + first_token * stack.columns,
        stack.out + first_token * (stack.rows // 2 if stack.gated else stack.rows),
        token_count,
        stack.activation,
        stack.values + first_panel * columns * PANEL,
        stack.scales + (first_panel * (columns // GROUP_SIZE) * PANEL if stack.scales else 0),
        stack.bias + (matrix * stack.rows if stack.bias else 0),
        stack.rows,
        stack.columns,
        stack.gated,
        stack.x_int16 + first_token * columns,
        stack.x_scales + first_token,
    )


@routine
def _multiply_panels(job: Product, begin: int, end: int) -> None:
    sums = stack_floats(_TILE_SIZE)
    if job.token_count == 1:  # bound by memory, which one core reads faster in several streams
        gap = -((begin - end) // _STREAMS)
        for panel in range(begin, begin + gap):
            count = -((panel - end) // gap)
            with_constant(
                by_format(job.values, float_gemv_tile, int8_gemv_tile),
                count,
                _STREAMS,
                (job, panel, gap, sums),
            )
            for row in range(count):
                _epilogue(job, 0, panel + row * gap, sums + row * PANEL)
        return

    tile_rows = by_format(job.values, _FLOAT_TILE_ROWS, _INT8_TILE_ROWS)
    block_count = -(-job.token_count // max(_FEWEST_BLOCK_TOKENS, _BLOCK_ELEMENTS // job.columns))
    for block in range(block_count):
        first, stop = job.token_count * block // block_count, job.token_count * (block + 1) // block_count
        tile_count = -((first - stop) // tile_rows)
        prefetch_step = -(-PANEL // tile_count)  # each tile prefetches its share of the next panel
        for panel in range(begin, end):
            token = first
            for index in range(tile_count):
                count = (stop - token) // (tile_count - index)
                prefetched = job.values + ((panel + 1) * PANEL + index * prefetch_step) * stored_columns(job)
                arguments = job, token, panel, prefetched, prefetch_step, sums
                with_constant(
                    by_format(job.values, float_gemm_tile, int8_gemm_tile), count, tile_rows, arguments
                )
                for row in range(count):
                    _epilogue(job, token + row, panel, sums + row * PANEL)
                token += count


@inlined
def _epilogue(job: Product, token: int, panel: int, sums: Floats) -> None:
    """Turn one token's sums for one panel into its outputs."""
    scale = job.x_scales[token] if job.scales else 1.0
    lower, upper = load(sums, HALF) * scale, load(sums + HALF, HALF) * scale
    width = job.rows // 2 if job.gated else job.rows
    at = panel * (HALF if job.gated else PANEL)
    out, left = job.out + (token * width + at), width - at
    if job.bias:
        lower = lower + load_first(job.bias + at, left, HALF)
        if job.gated:
            upper = upper + load_first(job.bias + (width + at), left, HALF)
        else:
            upper = upper + load_first(job.bias + (at + HALF), left - HALF, HALF)
    lower = activated(lower, job.activation)
    if job.gated:
        store_first(out, left, lower * (clamped_up(upper) if job.activation == CLAMPED_SWIGLU else upper))
    else:
        store_first(out, left, lower)
        store_first(out + HALF, left - HALF, activated(upper, job.activation))
