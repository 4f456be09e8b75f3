"""Reads the codes of a panel, as integers for dot products or as floats."""

from typing import Any

from llvmlite import ir
from numba import types

from ullage_kernels.cpu.language import dots
from ullage_kernels.cpu.language.formats import widened
from ullage_kernels.cpu.language.pointers import F32, I8, I32, I64, primitive
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.tiles import TileType, joined, repeated
from ullage_kernels.cpu.language.transfers import read
from ullage_kernels.cpu.quantized.layout import E2M1_ZERO, QUAD, RUN
from ullage_kernels.formats import E2M1_MAGNITUDES, QuantizedFormat

_WORDS = ir.VectorType(I32, PANEL)
_BYTES = ir.VectorType(I8, QUAD * PANEL)
_FLOATS = ir.VectorType(F32, PANEL)
_E2M1_INTEGERS = [E2M1_ZERO + sign * int(2 * size) for sign in (1, -1) for size in E2M1_MAGNITUDES]


def _quad(builder: Any, format: QuantizedFormat, run: Any, index: Any) -> Any:
    """Emit the integers of one of a run's eight quads, a byte each."""

    def field(first_word: int, bits: int) -> Any:
        word = builder.add(I64(first_word), builder.udiv(index, I64(8 // bits)))
        stored = read(builder, builder.gep(run, [builder.mul(word, I64(PANEL))]), I8, _BYTES.count)
        places = builder.trunc(builder.mul(builder.urem(index, I64(8 // bits)), I64(bits)), I8)
        shifted = builder.lshr(stored, repeated(builder, places, _BYTES.count))
        return builder.bitcast(builder.and_(shifted, _BYTES(2**bits - 1)), _WORDS)

    if format.bits == 8:
        return field(0, 8)
    if format.codes == "e2m1":
        return dots.looked_up(builder, field(0, 4), _E2M1_INTEGERS)
    if format.bits == 4:
        return field(0, 4)
    return builder.or_(field(0, 4), builder.shl(field(4, format.bits - 4), _WORDS(4)))


def _locate(builder: Any, format: QuantizedFormat, panel: Any, column: Any) -> tuple[Any, Any]:
    """Emit the address of a column's run, and the index of its quad there."""
    run = builder.gep(panel, [builder.mul(builder.udiv(column, I64(RUN)), I64(format.bits * PANEL))])
    return run, builder.udiv(builder.urem(column, I64(RUN)), I64(QUAD))


@primitive
def load_quads(_: Any, constants: Any, panel: Any, group: Any) -> Any:
    """A group's codes as integers for `add_dots`, with a row for each quad."""
    layout = constants.value
    format, tile = layout.format, TileType(types.int32, layout.quads, PANEL)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, rows = builder.mul(args[2], I64(layout.group)), []
        run, index = _locate(builder, format, args[1], first)
        for quad in range(layout.quads):
            row = _quad(builder, format, run, builder.or_(index, I64(quad)))
            rows.append(builder.xor(row, _WORDS(0x8080_8080)) if layout.is_signed else row)
        return joined(builder, rows)

    return tile(constants, panel, types.int64), emit


@primitive
def load_column(_: Any, constants: Any, panel: Any, column: Any) -> Any:
    """One column's codes as floats."""
    format = constants.value.format

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if format.codes == "e4m3":
            address = builder.gep(args[1], [builder.mul(args[2], I64(PANEL // QUAD))])
            return joined(builder, [widened(builder, read(builder, address, I8, PANEL), "float8_e4m3fn")])
        quad = _quad(builder, format, *_locate(builder, format, args[1], args[2]))
        places = builder.trunc(builder.mul(builder.urem(args[2], I64(QUAD)), I64(8)), I32)
        integers = builder.and_(builder.lshr(quad, repeated(builder, places, PANEL)), _WORDS(0xFF))
        floats = builder.sitofp(integers, _FLOATS)
        if format.codes == "e2m1":
            floats = builder.fmul(builder.fsub(floats, _FLOATS(E2M1_ZERO)), _FLOATS(constants.value.step))
        return joined(builder, [floats])

    return TileType(types.float32, 1, PANEL)(constants, panel, types.int64), emit
