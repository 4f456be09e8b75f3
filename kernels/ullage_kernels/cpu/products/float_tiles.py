"""The inner loops of a product with a float matrix. Each writes a tile of sums, `[count, PANEL]`, to `out`.

A sum is one lane of one tile, and its terms are added from the first column to the last. The loops differ
only in which sums they compute together.
"""

from ullage_kernels.cpu.language.compiling import routine
from ullage_kernels.cpu.language.pointers import Floats, Stored, prefetch
from ullage_kernels.cpu.language.products import add_products, load_panels
from ullage_kernels.cpu.language.specializing import as_number
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.tiles import full
from ullage_kernels.cpu.language.transfers import store_rows

_LOOKAHEAD = 24 * PANEL


@routine
def gemm_tile(
    count: int, x: Floats, columns: int, weights: Stored, prefetched: Stored, prefetch_step: int, out: Floats
) -> None:
    """`count` tokens by one panel. The prefetch address moves `prefetch_step` elements for each column."""
    sums = full(count, PANEL, 0.0)
    for pair in range(columns // 2):
        prefetch(prefetched + 2 * pair * prefetch_step)
        for step in range(2):
            column = 2 * pair + step
            sums = add_products(sums, x + column, columns, load_panels(weights + column * PANEL, 0, 1))
    if columns % 2:
        column = columns - 1
        sums = add_products(sums, x + column, columns, load_panels(weights + column * PANEL, 0, 1))
    store_rows(out, PANEL, sums)


@routine
def gemv_tile(count: int, x: Floats, columns: int, weights: Stored, gap: int, out: Floats) -> None:
    """One token by `count` panels that lie `gap` panels apart."""
    sums, stride = full(count, PANEL, 0.0), gap * columns * PANEL
    for column in range(columns):
        for stream in range(as_number(count)):
            prefetch(weights + (stream * stride + column * PANEL + _LOOKAHEAD))
        sums = add_products(sums, x + column, 0, load_panels(weights + column * PANEL, stride, count))
    store_rows(out, PANEL, sums)
