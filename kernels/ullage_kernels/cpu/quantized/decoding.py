"""Decodes a panel to float32, exactly as `QuantizedRows.dequantized` does, for products and embeddings.

A product's terms are added from the first column to the last, as with a float matrix.
"""

from typing import Any, NamedTuple

from ullage_kernels.cpu.language.compiling import inlined
from ullage_kernels.cpu.language.pointers import Floats, stack_floats
from ullage_kernels.cpu.language.products import add_products
from ullage_kernels.cpu.language.specializing import constant
from ullage_kernels.cpu.language.target import LANES, PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.tiles import Tile
from ullage_kernels.cpu.language.transfers import load, load_rows, store, store_rows
from ullage_kernels.cpu.products.panels import Lookup, place
from ullage_kernels.cpu.products.shares import part_count
from ullage_kernels.cpu.quantized.blocks import Block, QuantizedJob, group_count, multiply_part
from ullage_kernels.cpu.quantized.codes import load_column
from ullage_kernels.cpu.quantized.factors import load_factors
from ullage_kernels.cpu.quantized.layout import Weights

_TILE_TOKENS = 8 if LANES == 16 else 4


class QuantizedEmbedJob(NamedTuple):
    lookup: Lookup
    weights: Weights


def multiply_decoded(job: QuantizedJob) -> None:
    parts = part_count(job.product)
    in_parallel(multiply_part, (job, _add_group, parts), parts, job.product.pool)


@inlined
def _add_group(job: QuantizedJob, block: Block, panel: int, group: int, sums: Floats) -> None:
    weights, layout, columns, count = job.weights, job.weights.layout, job.weights.columns, block.token_count
    x = job.product.x + (block.first_token * columns + group * layout.group)
    if count == 1:  # each value is used once, so none needs to be kept
        store(sums, _decode_group(weights, block.matrix, panel, group, _add_column, x, load(sums, PANEL)))
        return
    values = stack_floats(layout.group_values)
    width = _decode_group(weights, block.matrix, panel, group, _keep_column, values, 0)
    tiled = count - count % _TILE_TOKENS
    for token in range(0, tiled, _TILE_TOKENS):
        _add_tile(constant(_TILE_TOKENS), x + token * columns, columns, values, width, sums + token * PANEL)
    for token in range(tiled, count):
        _add_tile(constant(1), x + token * columns, columns, values, width, sums + token * PANEL)


@inlined
def _add_tile(count: int, x: Floats, stride: int, values: Floats, width: int, sums: Floats) -> None:
    totals = load_rows(sums, PANEL, count, PANEL)
    for column in range(width):
        totals = add_products(totals, x + column, stride, load(values + column * PANEL, PANEL))
    store_rows(sums, PANEL, totals)


@inlined
def _decode_group(
    weights: Weights, matrix: int, panel: int, group: int, use: Any, at: Floats, total: Any
) -> Any:
    """Fold the group's columns into `total` with `use(total, at, the column's index, its values)`."""
    layout, codes = weights.layout, weights.codes + panel * weights.panel_words
    first, table = group * layout.group, weights.table + matrix * weights.columns
    scale, zero, minimum = load_factors(weights, panel, 0 if layout.looks_up else first)
    for index in range(min(layout.group, weights.columns - first)):
        if layout.looks_up:
            scale, zero, minimum = load_factors(weights, panel, table[first + index])
        total = use(total, at, index, (load_column(layout, codes, first + index) - zero) * scale - minimum)
    return total


@inlined
def _add_column(total: Tile, x: Floats, index: int, values: Tile) -> Tile:
    return add_products(total, x + index, 0, values)


@inlined
def _keep_column(count: int, out: Floats, index: int, values: Tile) -> int:
    store(out + index * PANEL, values)
    return count + 1


def embed_decoded(job: QuantizedEmbedJob) -> None:
    lookup, weights, values = job.lookup, job.weights, stack_floats(job.weights.layout.group_values)
    for token in range(lookup.token_count):
        row, out = lookup.ids[token] - lookup.first_id, lookup.out + token * lookup.columns
        if 0 <= row < lookup.rows:
            panel, lane = place(row, lookup.gate_count, False)
            for group in range(group_count(weights)):
                for index in range(_decode_group(weights, 0, panel, group, _keep_column, values, 0)):
                    held = group * weights.layout.group + index
                    column = weights.table[held] if weights.layout.is_sorted else held
                    out[column] = values[index * PANEL + lane] * lookup.scale
        else:
            for column in range(lookup.columns):
                out[column] = 0.0
