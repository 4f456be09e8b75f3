"""The inner loops of a matrix product. Each writes a tile of sums, `[rows, PANEL]`, to `out`.

A sum is one lane of one tile, and its terms are added from the first column to the last. With int8 weights
and int16 inputs the sum over a group of columns is exact, and the groups' scaled sums are added in order.
The loops differ only in which sums they compute together.
"""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import inlined, routine
from ullage_kernels.cpu.language.pointers import Floats, Halves, Shorts, Stored, prefetch
from ullage_kernels.cpu.language.products import add_products, load_panels
from ullage_kernels.cpu.language.specializing import as_number
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.tiles import fma, full, to_floats
from ullage_kernels.cpu.language.transfers import load, load_rows, store_rows
from ullage_kernels.cpu.panels import GROUP_SIZE

_PAIRS = 2 * PANEL
_LOOKAHEAD = 24 * PANEL


class Product(NamedTuple):
    x: Floats
    out: Floats
    token_count: int
    activation: int
    values: Stored
    scales: Halves  # present for int8
    bias: Floats
    rows: int
    columns: int
    gated: bool
    x_int16: Shorts  # scratch for int8: x in int16, padded to whole groups
    x_scales: Floats  # scratch for int8: what 1 stands for in each row of `x_int16`


@inlined
def stored_columns(job: Product) -> int:
    return (job.columns + GROUP_SIZE - 1) & -GROUP_SIZE if job.scales else job.columns


@routine
def float_gemm_tile(
    count: int, job: Product, token: int, panel: int, prefetched: Stored, prefetch_step: int, out: Floats
) -> None:
    """`count` tokens by one panel. The prefetch address moves `prefetch_step` elements for each column."""
    x, weights = job.x + token * job.columns, job.values + panel * job.columns * PANEL
    sums = full(count, PANEL, 0.0)
    for pair in range(job.columns // 2):
        prefetch(prefetched + 2 * pair * prefetch_step)
        for step in range(2):
            column = 2 * pair + step
            sums = add_products(sums, x + column, job.columns, load_panels(weights + column * PANEL, 0, 1))
    if job.columns % 2:
        column = job.columns - 1
        sums = add_products(sums, x + column, job.columns, load_panels(weights + column * PANEL, 0, 1))
    store_rows(out, PANEL, sums)


@routine
def int8_gemm_tile(
    count: int, job: Product, token: int, panel: int, prefetched: Stored, prefetch_step: int, out: Floats
) -> None:
    columns = stored_columns(job)
    groups = columns // GROUP_SIZE
    x, weights = job.x_int16 + token * columns, job.values + panel * columns * PANEL
    scales = job.scales + panel * groups * PANEL
    sums = full(count, PANEL, 0.0)
    for group in range(groups):
        prefetch(scales + (groups + group) * PANEL)
        exact = full(count, PANEL, 0)
        for pair in range(GROUP_SIZE // 2):
            column = group * GROUP_SIZE + 2 * pair
            prefetch(prefetched + column * prefetch_step)
            exact = add_products(exact, x + column, columns, load(weights + column * PANEL, _PAIRS))
        sums = fma(to_floats(exact), load_rows(scales + group * PANEL, 0, count, PANEL), sums)
    store_rows(out, PANEL, sums)


@routine
def float_gemv_tile(count: int, job: Product, panel: int, gap: int, out: Floats) -> None:
    """The only token by `count` panels that lie `gap` panels apart."""
    weights, stride = job.values + panel * job.columns * PANEL, gap * job.columns * PANEL
    sums = full(count, PANEL, 0.0)
    for column in range(job.columns):
        for stream in range(as_number(count)):
            prefetch(weights + (stream * stride + column * PANEL + _LOOKAHEAD))
        sums = add_products(sums, job.x + column, 0, load_panels(weights + column * PANEL, stride, count))
    store_rows(out, PANEL, sums)


@routine
def int8_gemv_tile(count: int, job: Product, panel: int, gap: int, out: Floats) -> None:
    columns = stored_columns(job)
    groups = columns // GROUP_SIZE
    weights, stride = job.values + panel * columns * PANEL, gap * columns * PANEL
    scales, scale_stride = job.scales + panel * groups * PANEL, gap * groups * PANEL
    sums = full(count, PANEL, 0.0)
    for group in range(groups):
        for stream in range(as_number(count)):
            prefetch(scales + (stream * scale_stride + (group + 4) * PANEL))
        exact = full(count, PANEL, 0)
        for pair in range(GROUP_SIZE // 2):
            column = group * GROUP_SIZE + 2 * pair
            for stream in range(as_number(count)):
                prefetch(weights + (stream * stride + column * PANEL + 2 * _LOOKAHEAD))
            pairs = load_rows(weights + column * PANEL, stride, count, _PAIRS)
            exact = add_products(exact, job.x_int16 + column, 0, pairs)
        sums = fma(to_floats(exact), load_rows(scales + group * PANEL, scale_stride, count, PANEL), sums)
    store_rows(out, PANEL, sums)
