"""Moves tiles between memory and registers, widening and narrowing on the way.

Row and lane counts must be constants. No address needs alignment, and strides count elements.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ullage_kernels.cpu.language.formats import narrowed, widened
from ullage_kernels.cpu.language.pointers import I32, I64, STORAGE, PointerType, call_llvm, primitive
from ullage_kernels.cpu.language.tiles import TileType, joined, repeated, shuffled


def _loaded_type(pointer: PointerType, rows: int, lanes: Any) -> TileType:
    return TileType(types.int32 if pointer.element == "int32" else types.float32, rows, lanes.literal_value)


def row_address(builder: Any, first: Any, stride: Any, row: int) -> Any:
    return builder.gep(first, [builder.mul(stride, I64(row))])


def read(builder: Any, address: Any, element: Any, lanes: int) -> Any:
    """Emit the load of an LLVM vector as it is stored."""
    return builder.load(builder.bitcast(address, ir.VectorType(element, lanes).as_pointer()), align=1)


def _write(builder: Any, address: Any, row: Any) -> None:
    builder.store(row, builder.bitcast(address, row.type.as_pointer()), align=1)


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeated(builder, builder.trunc(count, I32), lanes))


@primitive
def load(_: Any, pointer: Any, lanes: Any) -> Any:
    """One row."""
    tile = _loaded_type(pointer, 1, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = read(builder, args[0], STORAGE[pointer.element], tile.lanes)
        return joined(builder, [widened(builder, stored, pointer.element)])

    return tile(pointer, lanes), emit


@primitive
def load_rows(_: Any, pointer: Any, stride: Any, rows: Any, lanes: Any) -> Any:
    tile = _loaded_type(pointer, rows.literal_value, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = [row_address(builder, args[0], args[1], row) for row in range(tile.rows)]
        stored = [read(builder, address, STORAGE[pointer.element], tile.lanes) for address in addresses]
        return joined(builder, [widened(builder, row, pointer.element) for row in stored])

    return tile(pointer, types.int64, rows, lanes), emit


@primitive
def load_spread(_: Any, pointer: Any, stride: Any, rows: Any, lanes: Any) -> Any:
    """Rows that are each full of one float32 or int32."""
    tile = _loaded_type(pointer, rows.literal_value, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        numbers = [builder.load(row_address(builder, args[0], args[1], row)) for row in range(tile.rows)]
        return joined(builder, [repeated(builder, number, tile.lanes) for number in numbers])

    return tile(pointer, types.int64, rows, lanes), emit


@primitive
def load_first(_: Any, pointer: Any, count: Any, lanes: Any) -> Any:
    """One row of float32, of which at most `count` lanes are read. The others are 0."""
    tile = _loaded_type(pointer, 1, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = args[0], _first_lanes(builder, args[1], tile.lanes)
        name = f"llvm.masked.load.v{tile.lanes}f32.p0"
        with builder.if_else(builder.icmp_signed(">=", args[1], I64(tile.lanes)), likely=True) as branches:
            with branches[0]:
                whole = read(builder, address, tile.vector.element, tile.lanes), builder.block
            with branches[1]:
                part = call_llvm(builder, name, tile.vector, address, I32(4), mask, tile.vector(0.0))
                part_block = builder.block
        row = builder.phi(tile.vector)
        row.add_incoming(*whole)
        row.add_incoming(part, part_block)
        return joined(builder, [row])

    return tile(pointer, types.int64, lanes), emit


@primitive
def store(_: Any, pointer: Any, tile: Any) -> Any:
    """Write one row."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _write(builder, args[0], narrowed(builder, builder.extract_value(args[1], 0), pointer.element))

    return types.none(pointer, tile), emit


@primitive
def store_rows(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for row in range(tile.rows):
            stored = narrowed(builder, builder.extract_value(args[2], row), pointer.element)
            _write(builder, row_address(builder, args[0], args[1], row), stored)

    return types.none(pointer, types.int64, tile), emit


@primitive
def store_first(_: Any, pointer: Any, count: Any, tile: Any) -> Any:
    """Write at most `count` lanes of one row of float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row, name = builder.extract_value(args[2], 0), f"llvm.masked.store.v{tile.lanes}f32.p0"
        with builder.if_else(builder.icmp_signed(">=", args[1], I64(tile.lanes)), likely=True) as branches:
            with branches[0]:
                _write(builder, args[0], row)
            with branches[1]:
                mask = _first_lanes(builder, args[1], tile.lanes)
                call_llvm(builder, name, ir.VoidType(), row, args[0], I32(4), mask)

    return types.none(pointer, types.int64, tile), emit


@primitive
def scatter(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Write the lanes of one row `stride` apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = narrowed(builder, builder.extract_value(args[2], 0), pointer.element)
        for lane in range(tile.lanes):
            address = row_address(builder, args[0], args[1], lane)
            builder.store(builder.extract_element(stored, I32(lane)), address)

    return types.none(pointer, types.int64, tile), emit


@primitive
def copy_transposed(_: Any, source: Any, target: Any, size: Any) -> Any:
    """Copy a square, whose constant size is a power of two, with its rows made into columns."""
    lanes, half = size.literal_value, size.literal_value // 2
    zipped = [side * lanes + lane for lane in range(lanes) for side in (0, 1)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        element = STORAGE[source.element]
        rows = [
            read(builder, builder.gep(args[0], [I64(row * lanes)]), element, lanes) for row in range(lanes)
        ]
        for _ in range(half.bit_length()):  # each round moves one bit from an element's row to its lane
            rows = [
                shuffled(builder, rows[row], zipped[at : at + lanes], rows[half + row])
                for row in range(half)
                for at in (0, lanes)
            ]
        for index, row in enumerate(rows):
            _write(builder, builder.gep(args[1], [I64(index * lanes)]), row)

    return types.none(source, target, size), emit


@primitive
def read_float(_: Any, pointer: Any) -> Any:
    """One float of any format, as a float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        stored = read(builder, args[0], STORAGE[pointer.element], 1)
        return builder.extract_element(widened(builder, stored, pointer.element), I32(0))

    return types.float32(pointer), emit
