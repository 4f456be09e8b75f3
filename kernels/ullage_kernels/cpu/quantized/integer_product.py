"""The product of rounded x with the codes themselves.

A group's dot product is an exact integer, so its bits cannot depend on how the tokens are tiled. It is
multiplied by the product of the two scales and added to the sum, and then any offset's term is added.
"""

from ullage_kernels.cpu.language.compiling import inlined
from ullage_kernels.cpu.language.dots import add_dots
from ullage_kernels.cpu.language.pointers import Floats, Ints, as_floats
from ullage_kernels.cpu.language.products import add_products
from ullage_kernels.cpu.language.specializing import chosen, constant
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.threads import in_parallel
from ullage_kernels.cpu.language.tiles import Tile, fma, full, to_floats
from ullage_kernels.cpu.language.transfers import load_rows, load_spread, store_rows
from ullage_kernels.cpu.products.shares import part_count
from ullage_kernels.cpu.quantized.blocks import Block, QuantizedJob, multiply_part
from ullage_kernels.cpu.quantized.codes import load_quads
from ullage_kernels.cpu.quantized.factors import load_scale_and_offset
from ullage_kernels.cpu.quantized.layout import Layout
from ullage_kernels.cpu.quantized.rounding import ROUNDED_PER_TASK, first_record, round_tokens
from ullage_kernels.cpu.quantized.winograd import paired_dots, paired_weights

_TILE_TOKENS = 4
_Factors = tuple[Tile, Tile]  # a scale and an offset


def multiply_integers(job: QuantizedJob) -> None:
    product, parts = job.product, part_count(job.product)
    in_parallel(round_tokens, job, -(-product.token_count // ROUNDED_PER_TASK), product.pool)
    in_parallel(multiply_part, (job, _add_group, parts), parts, product.pool)


@inlined
def _add_group(job: QuantizedJob, block: Block, panel: int, group: int, sums: Floats) -> None:
    weights, layout, count = job.weights, job.weights.layout, block.token_count
    codes, records = weights.codes + panel * weights.panel_words, first_record(job, block, group)
    factors = load_scale_and_offset(weights, panel, group * layout.group)
    if count == 1:  # each code is used once, so none needs to be kept
        dots = _dots(layout, constant(1), records, load_quads(layout, codes, group))
        _add_scaled(layout, constant(1), records, dots, factors, sums)
        return
    plain = load_quads(layout, codes, group)
    quads = chosen(layout.uses_winograd, paired_weights, _as_they_are)(layout, plain)
    tiled = count - count % _TILE_TOKENS
    for token in range(0, tiled, _TILE_TOKENS):
        record = records + token * layout.record_words
        _add_tile(layout, constant(_TILE_TOKENS), record, quads, factors, sums + token * PANEL)
    for token in range(tiled, count):
        record = records + token * layout.record_words
        _add_tile(layout, constant(1), record, quads, factors, sums + token * PANEL)


@inlined
def _as_they_are(layout: Layout, quads: Tile) -> Tile:
    return quads


@inlined
def _add_tile(
    layout: Layout, count: int, records: Ints, quads: Tile, factors: _Factors, sums: Floats
) -> None:
    dots = chosen(layout.uses_winograd, _dots_by_pairs, _dots)(layout, count, records, quads)
    _add_scaled(layout, count, records, dots, factors, sums)


@inlined
def _dots(layout: Layout, count: int, records: Ints, quads: Tile) -> Tile:
    stride, terms = layout.record_words, records + (layout.quads + 1)
    start = full(count, PANEL, 0) if layout.has_offsets else load_spread(terms, stride, count, PANEL)
    return to_floats(add_dots(start, records, stride, quads, layout.integer_bits))


@inlined
def _dots_by_pairs(layout: Layout, count: int, records: Ints, quads: Tile) -> Tile:
    start = load_spread(records + (layout.quads + 2), layout.record_words, count, PANEL)
    return paired_dots(layout, start, records, quads)


@inlined
def _add_scaled(
    layout: Layout, count: int, records: Ints, dots: Tile, factors: _Factors, sums: Floats
) -> None:
    (scale, offset), stride, floats = factors, layout.record_words, as_floats(records + layout.quads)
    totals = fma(
        dots, load_spread(floats, stride, count, PANEL) * scale, load_rows(sums, PANEL, count, PANEL)
    )
    if layout.has_offsets:
        totals = add_products(totals, floats + 1, stride, offset)
    store_rows(sums, PANEL, totals)
