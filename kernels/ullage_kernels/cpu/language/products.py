"""The innermost step of every matrix product."""

from typing import Any

from llvmlite import ir
from numba import types

from ullage_kernels.cpu.language import target
from ullage_kernels.cpu.language.formats import widened
from ullage_kernels.cpu.language.pointers import F32, I32, STORAGE, primitive
from ullage_kernels.cpu.language.tiles import TileType, joined, multiply_add, repeated, shuffled
from ullage_kernels.cpu.language.transfers import read, row_address


@primitive
def add_products(_: Any, sums: Any, factors: Any, stride: Any, weights: Any) -> Any:
    """Return sums[r] + factors[r * stride] * weights[r], where one row of weights serves every r."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = []
        for index in range(sums.rows):
            total = builder.extract_value(args[0], index)
            row = builder.extract_value(args[3], index % weights.rows)
            factor = builder.load(row_address(builder, args[1], args[2], index))
            rows.append(multiply_add(builder, repeated(builder, factor, sums.lanes), row, total))
        return joined(builder, rows)

    return sums(sums, factors, types.int64, weights), emit


@primitive
def load_panels(_: Any, pointer: Any, stride: Any, panels: Any) -> Any:
    """One column from each of a constant number of float panels, as a row each.

    bfloat16 lanes i and i + PANEL / 2 share a word, so one shift and one mask widen them all.
    """
    tile = TileType(types.float32, panels.literal_value, target.PANEL)

    def column(builder: Any, address: Any) -> Any:
        if pointer.element != "bfloat16":
            return widened(
                builder, read(builder, address, STORAGE[pointer.element], tile.lanes), pointer.element
            )
        words = read(builder, address, I32, tile.lanes // 2)
        lower, upper = builder.shl(words, words.type(16)), builder.and_(words, words.type(-0x1_0000))
        return builder.bitcast(
            shuffled(builder, lower, range(tile.lanes), upper), ir.VectorType(F32, tile.lanes)
        )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = [row_address(builder, args[0], args[1], row) for row in range(tile.rows)]
        return joined(builder, [column(builder, address) for address in addresses])

    return tile(pointer, types.int64, panels), emit
