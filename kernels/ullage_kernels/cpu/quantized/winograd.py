"""Winograd's inner product, which trades half of the multiplications for additions:

    x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

Of the last two terms, one is found when x is rounded and the other once for all tokens. Zen has four vector
units of which only two multiply, so taking most quads in such pairs keeps all four busy. Each factor must fit
in a byte, which limits this to narrow codes and x to `Layout.largest_input`. The first factor is unsigned and
the second signed, so w1 and w0 are biased to centre them. All of it is exact, and changes no result.

A sum and the weights' excess both start from the bits of ROUNDER. Read as floats, their difference is then
the dot product, with no conversion.
"""

from typing import Any

from numba import types

from ullage_kernels.cpu.functions import ROUNDER_BITS
from ullage_kernels.cpu.language.dots import BYTES, WORDS, by_vnni, spread_word
from ullage_kernels.cpu.language.pointers import primitive
from ullage_kernels.cpu.language.tiles import TileType, concatenated, joined, registers, shuffled
from ullage_kernels.cpu.quantized.layout import QUAD, Layout

_STEPS = (0, 1), (2,), (4, 5), (3,), (6, 7)  # if all the quads were paired, multipliers would be idle


def _steps(layout: Layout) -> tuple[tuple[int, ...], ...]:
    return _STEPS if layout.uses_winograd else ()


def _biases(layout: Layout) -> tuple[int, int]:
    return layout.largest_input - 128, layout.largest_input


def _bytes(builder: Any, tile: Any, row: int) -> list[Any]:
    return [builder.bitcast(each, BYTES) for each in registers(builder, builder.extract_value(tile, row))]


@primitive
def paired_weights(_: Any, constants: Any, quads: Any) -> Any:
    """A group's integers with their biases, and one more row: the bits of ROUNDER + their excess."""
    layout = constants.value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [_bytes(builder, args[1], quad) for quad in range(quads.rows)]
        products = [WORDS(ROUNDER_BITS)] * len(rows[0])
        for pair in (step for step in _steps(layout) if len(step) == 2):
            for quad, bias in zip(pair, _biases(layout), strict=True):
                rows[quad] = [builder.add(each, BYTES(bias)) for each in rows[quad]]
            operands = zip(products, rows[pair[1]], rows[pair[0]], strict=True)
            products = [by_vnni(builder, total, [w1], [w0]) for total, w1, w0 in operands]
        rows.append(products)
        return joined(
            builder, [concatenated(builder, [builder.bitcast(each, WORDS) for each in row]) for row in rows]
        )

    return TileType(types.int32, quads.rows + 1, quads.lanes)(constants, quads), emit


@primitive
def input_excess(_: Any, constants: Any, integers: Any) -> Any:
    """For a group of rounded x, terms that add up to what `paired_dots` will have in excess."""
    layout = constants.value
    partners, biases = [layout.group] * layout.group, [0] * layout.group
    for pair in (step for step in _steps(layout) if len(step) == 2):
        first, second = (slice(quad * QUAD, (quad + 1) * QUAD) for quad in pair)
        partners[first] = range(second.start, second.stop)
        biases[first], biases[second] = ([bias] * QUAD for bias in _biases(layout))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x = builder.extract_value(args[1], 0)
        factors = builder.add(shuffled(builder, x, partners, x.type(0)), x.type(biases))
        return joined(builder, [builder.mul(x, factors)])

    return integers(constants, integers), emit


@primitive
def paired_dots(_: Any, constants: Any, start: Any, records: Any, weights: Any) -> Any:
    """Each token's dot products, as floats. It starts from the bits of ROUNDER less its excess."""
    layout, tile = constants.value, start.of(types.float32)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        totals = [registers(builder, builder.extract_value(args[1], token)) for token in range(tile.rows)]
        for step in _steps(layout):
            columns = list(zip(*(_bytes(builder, args[3], quad) for quad in step), strict=True))
            for token, row in enumerate(totals):
                x = [spread_word(builder, args[2], token * layout.record_words + quad) for quad in step]
                for index, w in enumerate(columns):
                    factors = (builder.add(x[0], w[1]), builder.add(x[1], w[0])) if x[1:] else (w[0], x[0])
                    row[index] = by_vnni(builder, row[index], [factors[0]], [factors[1]])
        excess = builder.bitcast(builder.extract_value(args[3], layout.quads), tile.vector)
        rows = [builder.bitcast(concatenated(builder, row), tile.vector) for row in totals]
        return joined(builder, [builder.fsub(row, excess) for row in rows])

    return tile(constants, start, records, weights), emit
