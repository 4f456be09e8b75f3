"""The product of rounded x with the codes themselves.

A group's dot product is an exact integer, so its bits cannot depend on how the tokens are tiled. It is
multiplied by the product of the two scales and added to the sum, and then any offset's term is added.
"""

from ullage_kernels.cpu.language.compiling import inlined
from ullage_kernels.cpu.language.dots import add_dots
from ullage_kernels.cpu.language.pointers import Floats, Ints, as_floats
from ullage_kernels.cpu.language.products import add_products
from ullage_kernels.cpu.language.specializing import constant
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

_TILE_TOKENS = 4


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
        _add_tile(constant(1), layout, load_quads(layout, codes, group), factors, records, sums)
        return
    quads, tiled = load_quads(layout, codes, group), count - count % _TILE_TOKENS
    for token in range(0, tiled, _TILE_TOKENS):
        record = records + token * layout.record_words
        _add_tile(constant(_TILE_TOKENS), layout, quads, factors, record, sums + token * PANEL)
    for token in range(tiled, count):
        record = records + token * layout.record_words
        _add_tile(constant(1), layout, quads, factors, record, sums + token * PANEL)


@inlined
def _add_tile(
    count: int, layout: Layout, quads: Tile, factors: tuple[Tile, Tile], records: Ints, sums: Floats
) -> None:
    (scale, offset), stride = factors, layout.record_words
    scales, terms = records + layout.quads, records + (layout.quads + 1)
    dots = full(count, PANEL, 0) if layout.has_offsets else load_spread(terms, stride, count, PANEL)
    dots = add_dots(dots, records, stride, quads, layout.bits)
    scales = load_spread(as_floats(scales), stride, count, PANEL) * scale
    totals = fma(to_floats(dots), scales, load_rows(sums, PANEL, count, PANEL))
    if layout.has_offsets:
        totals = add_products(totals, as_floats(terms), stride, offset)
    store_rows(sums, PANEL, totals)
