"""The innermost step of every matrix product."""

from typing import Any

from llvmlite import ir
from numba import types

from ullage_kernels.cpu.language import target
from ullage_kernels.cpu.language.formats import widened
from ullage_kernels.cpu.language.pointers import F32, I16, I32, STORAGE, call_llvm, primitive
from ullage_kernels.cpu.language.tiles import TileType, joined, multiply_add, repeated, shuffled
from ullage_kernels.cpu.language.transfers import read, row_address


@primitive
def add_products(_: Any, sums: Any, factors: Any, stride: Any, weights: Any) -> Any:
    """Return sums[r] + factors[r * stride] * weights[r], where one row of weights serves every r.

    With int32 sums the factor is two neighbouring int16, and so is each lane of the weights. Both
    products are added, exactly.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = []
        for index in range(sums.rows):
            total = builder.extract_value(args[0], index)
            row = builder.extract_value(args[3], index % weights.rows)
            address = row_address(builder, args[1], args[2], index)
            if sums.element == types.float32:
                factor = repeated(builder, builder.load(address), sums.lanes)
                rows.append(multiply_add(builder, factor, row, total))
            else:
                pair = builder.load(builder.bitcast(address, I32.as_pointer()), align=2)
                rows.append(builder.add(total, _pair_products(builder, pair, row)))
        return joined(builder, rows)

    return sums(sums, factors, types.int64, weights), emit


def _pair_products(builder: Any, pair: Any, row: Any) -> Any:
    count = row.type.count
    if target.PAIR_PRODUCTS is None:
        pairs = builder.bitcast(repeated(builder, pair, count // 2), row.type)
        products = builder.mul(*(builder.sext(each, ir.VectorType(I32, count)) for each in (pairs, row)))
        return builder.add(*(shuffled(builder, products, range(at, count, 2)) for at in (0, 1)))
    half = count // 2
    pairs = builder.bitcast(repeated(builder, pair, target.LANES), ir.VectorType(I16, half))
    result = ir.VectorType(I32, target.LANES)
    lower, upper = (
        call_llvm(builder, target.PAIR_PRODUCTS, result, pairs, shuffled(builder, row, range(at, at + half)))
        for at in (0, half)
    )
    return shuffled(builder, lower, range(half), upper)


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
