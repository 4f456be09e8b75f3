"""The inner loops of a product with a float matrix.

A sum is one lane of one tile, and its terms are added from the first column to the last. The loops differ
only in which sums they compute together.
"""

from typing import NamedTuple

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Stored, prefetch
from ullage_kernels.cpu.language.products import add_products, load_panels
from ullage_kernels.cpu.language.specializing import as_number
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.tiles import full
from ullage_kernels.cpu.language.transfers import load_rows, store_rows

_LOOKAHEAD = 768  # elements
_LINE_COLUMNS = 1 if PANEL == 32 else 2  # of 16-bit weights in a cache line


class TileOperands(NamedTuple):
    x: Floats
    weights: Stored
    columns: int  # of the whole matrix
    depth: int  # columns to add
    ahead: Stored  # the first address to prefetch
    step: int  # elements that it moves for each column
    resumed: bool  # else the sums begin at zero
    sums: Floats  # [panels, tokens, PANEL]


@routine
def gemm_tile(count: int, width: int, operands: TileOperands) -> None:
    """Add some columns to the sums of `count` tokens by `width` panels, which is one or two."""
    x, weights, columns, depth, ahead, step, resumed, sums = operands
    stride, paired, second_sums = columns * PANEL, as_number(width) == 2, sums + as_number(count) * PANEL
    first = load_rows(sums, PANEL, count, PANEL) if resumed else full(count, PANEL, 0.0)
    second = load_rows(second_sums, PANEL, count, PANEL) if paired and resumed else first
    for line in range(depth // _LINE_COLUMNS):
        for panel in range(as_number(width)):
            prefetch(ahead + (panel * stride + line * _LINE_COLUMNS * step))
        for within in range(_LINE_COLUMNS):
            column = line * _LINE_COLUMNS + within
            first = add_products(first, x + column, columns, load_panels(weights + column * PANEL, 0, 1))
            if paired:
                second = add_products(
                    second, x + column, columns, load_panels(weights + (stride + column * PANEL), 0, 1)
                )
    if depth % _LINE_COLUMNS:
        column = depth - 1
        first = add_products(first, x + column, columns, load_panels(weights + column * PANEL, 0, 1))
    store_rows(sums, PANEL, first)
    if paired:
        store_rows(second_sums, PANEL, second)


@routine
def gemv_tile(count: int, x: Floats, columns: int, weights: Stored, gap: int, out: Floats) -> None:
    """One token by `count` panels that lie `gap` panels apart. `out` is `[count, PANEL]`."""
    sums, stride = full(count, PANEL, 0.0), gap * columns * PANEL
    for column in range(columns):
        for stream in range(as_number(count)):
            prefetch(weights + (stream * stride + column * PANEL + _LOOKAHEAD))
        sums = add_products(sums, x + column, 0, load_panels(weights + column * PANEL, stride, count))
    store_rows(out, PANEL, sums)
