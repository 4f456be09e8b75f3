"""Tiles: a few rows of SIMD lanes, held in registers, whose shape is part of their type.

Operators work lane by lane, and a number or a single row stands for a tile full of it. Integers are 32 bits
wide, wrap, and shift as unsigned. No operation may be reordered or fused, so each lane's result depends on
that lane's inputs alone, whatever the tile's shape.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from ullage_kernels.cpu.language import target
from ullage_kernels.cpu.language.pointers import F32, I32, I64, call_llvm, primitive

Tile: TypeAlias = Any

_ELEMENTS = {types.float32: F32, types.int32: I32, types.boolean: ir.IntType(1)}


class TileType(types.Type):
    def __init__(self, element: Any, rows: int, lanes: int) -> None:
        self.element, self.rows, self.lanes = element, rows, lanes
        self.vector = ir.VectorType(_ELEMENTS[element], lanes)
        super().__init__(f"Tile({element}, {rows}, {lanes})")

    def of(self, element: Any) -> "TileType":
        return TileType(element, self.rows, self.lanes)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, tile.rows))


def joined(builder: Any, rows: list[Any]) -> Any:
    """Emit the tile made of these LLVM vectors."""
    tile = ir.ArrayType(rows[0].type, len(rows))(ir.Undefined)
    for index, row in enumerate(rows):
        tile = builder.insert_value(tile, row, index)
    return tile


def shuffled(builder: Any, first: Any, order: Any, second: Any = None) -> Any:
    """Emit a vector of the lanes that `order` picks from `first` followed by `second`."""
    indices = ir.VectorType(I32, len(order))(list(order))
    return builder.shuffle_vector(first, first if second is None else second, indices)


def registers(builder: Any, row: Any) -> list[Any]:
    """Emit a row of a tile, cut into registers."""
    starts = range(0, row.type.count, target.LANES)
    return [shuffled(builder, row, range(at, at + target.LANES)) for at in starts]


def concatenated(builder: Any, parts: list[Any]) -> Any:
    """Emit vectors of one type end to end. Their count is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffled(builder, lower, range(2 * lower.type.count), upper) for lower, upper in pairs]
    return parts[0]


def repeated(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return shuffled(builder, single, [0] * lanes)


def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if target.HAS_FMA:
        return call_llvm(builder, f"llvm.fma.v{a.type.count}f32", a.type, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def _rowwise(shape: TileType, emit_row: Callable[..., Any]) -> Callable[..., Any]:
    """An emitter that applies `emit_row` to each row of its arguments, with numbers made into `shape`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def row(kind: Any, value: Any, index: int) -> Any:
            if isinstance(kind, TileType):
                return builder.extract_value(value, index % kind.rows)
            return repeated(builder, context.cast(builder, value, kind, shape.element), shape.lanes)

        operands = list(zip(signature.args, args, strict=True))
        rows = [emit_row(builder, *(row(*each, index) for each in operands)) for index in range(shape.rows)]
        return joined(builder, rows)

    return emit


def _shape(*operands: Any) -> TileType | None:
    tiles = [operand for operand in operands if isinstance(operand, TileType)]
    return max(tiles, key=lambda tile: tile.rows, default=None)


def _define(function: Any, on_floats: str | None, on_ints: str | None) -> None:
    """Give tiles a binary operator, from the names of its LLVM instructions or its comparison."""
    compares = on_ints in ("<", ">", ">=", "==")

    def result(a: Any, b: Any) -> Any:
        shape = _shape(a, b)
        return shape.of(types.boolean) if shape and compares else shape

    def emit_row(builder: Any, a: Any, b: Any) -> Any:
        is_float = a.type.element == F32
        if compares:
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(on_ints, a, b)
        return getattr(builder, str(on_floats if is_float else on_ints))(a, b)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = _shape(*signature.args)
        assert shape is not None
        return _rowwise(shape, emit_row)(context, builder, signature, args)

    type_callable(function)(lambda _: result)
    for operands in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
        lower_builtin(function, *operands)(emit)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.xor, None, "xor")
_define(operator.lshift, None, "shl")
_define(operator.rshift, None, "lshr")
_define(operator.lt, "<", "<")
_define(operator.gt, ">", ">")
_define(operator.ge, ">=", ">=")
_define(operator.eq, "==", "==")


@primitive
def full(_: Any, rows: Any, lanes: Any, value: Any) -> Any:
    """A float32 or int32 tile of one value. Its sizes must be constants."""
    if not (hasattr(rows, "literal_value") and hasattr(lanes, "literal_value")):
        return None
    element = types.int32 if isinstance(value, types.Integer) else types.float32
    tile = TileType(element, rows.literal_value, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = context.cast(builder, args[2], value, element)
        return joined(builder, [repeated(builder, scalar, tile.lanes)] * tile.rows)

    return tile(rows, lanes, value), emit


@primitive
def lane_numbers(_: Any, lanes: Any) -> Any:
    """One row of 0, 1, 2, ..."""
    tile = TileType(types.int32, 1, lanes.literal_value)
    numbers = tile.vector(list(range(tile.lanes)))
    return tile(lanes), lambda context, builder, signature, args: joined(builder, [numbers])


@primitive
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once if the processor can."""
    shape = _shape(a, b, c)
    return shape and (shape(a, b, c), _rowwise(shape, multiply_add))


@primitive
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    shape = _shape(a, b)
    return shape and (shape(mask, a, b), _rowwise(shape, lambda builder, *rows: builder.select(*rows)))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive
def larger(_: Any, a: Any, b: Any) -> Any:
    """The larger float, or `b` if either is NaN."""
    shape = _shape(a, b)
    return shape and (shape(a, b), _rowwise(shape, _larger))


def _conversion(element: Any, instruction: str) -> Any:
    def convert(_: Any, tile: Any) -> Any:
        result = tile.of(element)
        emit = _rowwise(tile, lambda builder, row: getattr(builder, instruction)(row, result.vector))
        return result(tile), emit

    return primitive(convert)


to_floats = _conversion(types.float32, "sitofp")
bits_of = _conversion(types.int32, "bitcast")
from_bits = _conversion(types.float32, "bitcast")


def _reduction(combine: Callable[..., Any]) -> Any:
    """Reduce one row to a number, by folding its upper half onto its lower."""

    def reduce(_: Any, tile: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            row = builder.extract_value(args[0], 0)
            while half := row.type.count // 2:
                lower, upper = (shuffled(builder, row, range(at, at + half)) for at in (0, half))
                row = combine(builder, lower, upper)
            return builder.extract_element(row, I32(0))

        return tile.element(tile), emit

    return primitive(reduce)


lane_sum = _reduction(lambda builder, a, b: (builder.fadd if a.type.element == F32 else builder.add)(a, b))
lane_max = _reduction(_larger)


@primitive
def lane_max_magnitude(_: Any, tile: Any) -> Any:
    """Of one row of floats. Their bits are compared as integers, so NaN is the largest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ints = tile.of(types.int32).vector
        bits = builder.and_(builder.bitcast(builder.extract_value(args[0], 0), ints), ints(0x7FFF_FFFF))
        return builder.bitcast(
            call_llvm(builder, f"llvm.vector.reduce.smax.v{tile.lanes}i32", I32, bits), F32
        )

    return types.float32(tile), emit


@primitive
def lane_bits(_: Any, mask: Any) -> Any:
    """One row of comparisons as an integer, in which bit i is lane i."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(builder.extract_value(args[0], 0), ir.IntType(mask.lanes)), I64)

    return types.int64(mask), emit
