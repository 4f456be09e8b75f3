"""x @ W.T for `[tokens, columns]` activations and a matrix in panels, with its bias and activation.

An output is one lane of one tile, and its terms are added from the first column to the last. Tiles differ
only in which outputs they compute together, so no output depends on the batch or on the threads.

For int8 weights each row of x is first rounded to int16 with one scale. The sum over a group of columns is
then exact, and the groups' scaled sums are added in order.
"""

from typing import NamedTuple

from ullage_kernels.cpu.functions import ROUNDER, activated, magnitude
from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Halves, Shorts, Stored, prefetch, stack_floats
from ullage_kernels.cpu.language.products import add_products, load_panels
from ullage_kernels.cpu.language.specializing import by_format, with_constant
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.tiles import bits_of, fma, full, lane_max, lane_sum, larger, to_floats
from ullage_kernels.cpu.language.transfers import load, load_first, load_rows, store, store_first, store_rows
from ullage_kernels.cpu.panels import HALF
from ullage_kernels.quantization import GROUP_SIZE

_TILE_ROWS = 6
_TILE_SIZE = _TILE_ROWS * PANEL
_BLOCK_ELEMENTS = 64 * 1024


class Product(NamedTuple):
    x: Floats
    out: Floats
    token_count: int
    activation: int
    values: Stored
    scales: Halves
    bias: Floats
    rows: int
    columns: int
    gated: bool
    rounded: Shorts  # scratch for int8: x in int16, padded to whole groups
    steps: Floats  # scratch for int8: what 1 stands for in each rounded row
    thread_count: int


def multiply(job: Product) -> None:
    if job.scales:
        in_parallel(_round_rows, job, -(-job.token_count // 32), job.thread_count)
    in_parallel(_multiply_part, job, _part_count(job), job.thread_count)


@inlined
def _part_count(job: Product) -> int:
    return job.thread_count * (1 if job.token_count < 4 else 3)


@inlined
def _padded_columns(job: Product) -> int:
    return -(-job.columns // GROUP_SIZE) * GROUP_SIZE


@routine
def _round_rows(job: Product, task: int, thread: int) -> None:
    for token in range(task * 32, min(task * 32 + 32, job.token_count)):
        x, rounded = job.x + token * job.columns, job.rounded + token * _padded_columns(job)
        highest, poison = full(1, GROUP_SIZE, 1e-30), full(1, GROUP_SIZE, 0.0)
        for at in range(0, job.columns, GROUP_SIZE):
            group = load_first(x + at, job.columns - at, GROUP_SIZE)
            highest, poison = larger(magnitude(group), highest), fma(group, 0.0, poison)
        step = lane_max(highest) / 32767
        job.steps[token] = step + lane_sum(poison)  # NaN unless the whole row is finite
        for at in range(0, job.columns, GROUP_SIZE):
            store(
                rounded + at,
                bits_of(fma(load_first(x + at, job.columns - at, GROUP_SIZE), 1 / step, ROUNDER)),
            )


@routine
def _multiply_part(job: Product, part: int, thread: int) -> None:
    panel_count, part_count = -(-job.rows // PANEL), _part_count(job)
    sums = stack_floats(_TILE_SIZE)
    tile = by_format(job.values, _float_tile, _int8_tile)
    block_count = -(-job.token_count // max(48, _BLOCK_ELEMENTS // job.columns))
    for block in range(block_count):
        first, end = job.token_count * block // block_count, job.token_count * (block + 1) // block_count
        tile_count = -((first - end) // _TILE_ROWS)
        for panel in range(panel_count * part // part_count, panel_count * (part + 1) // part_count):
            token = first
            for index in range(tile_count):
                height = (end - token) // (tile_count - index)
                with_constant(tile, height, _TILE_ROWS, (job, token, panel, sums))
                for row in range(height):
                    _finish(job, token + row, panel, sums + row * PANEL)
                token += height


@routine
def _float_tile(height: int, job: Product, token: int, panel: int, out: Floats) -> None:
    x, weights = job.x + token * job.columns, job.values + panel * job.columns * PANEL
    sums = full(height, PANEL, 0.0)
    for column in range(job.columns):
        prefetch(weights + (column + 64) * PANEL)
        sums = add_products(sums, x + column, job.columns, load_panels(weights + column * PANEL, 0, 1))
    store_rows(out, PANEL, sums)


@routine
def _int8_tile(height: int, job: Product, token: int, panel: int, out: Floats) -> None:
    columns = _padded_columns(job)
    x, weights = job.rounded + token * columns, job.values + panel * columns * PANEL
    scales = job.scales + panel * (columns // GROUP_SIZE) * PANEL
    sums = full(height, PANEL, 0.0)
    for group in range(columns // GROUP_SIZE):
        exact = full(height, PANEL, 0)
        for pair in range(GROUP_SIZE // 2):
            column = group * GROUP_SIZE + 2 * pair
            prefetch(weights + (column + 128) * PANEL)
            exact = add_products(exact, x + column, columns, load(weights + column * PANEL, _PAIRS))
        sums = fma(to_floats(exact), load_rows(scales + group * PANEL, 0, height, PANEL), sums)
    store_rows(out, PANEL, sums)


_PAIRS = 2 * PANEL


@inlined
def _finish(job: Product, token: int, panel: int, sums: Floats) -> None:
    """Turn one token's sums for one panel into its outputs."""
    step = job.steps[token] if job.scales else 1.0
    lower, upper = load(sums, HALF) * step, load(sums + HALF, HALF) * step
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
        store_first(out, left, lower * upper)
    else:
        store_first(out, left, lower)
        store_first(out + HALF, left - HALF, activated(upper, job.activation))
