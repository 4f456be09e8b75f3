"""Reads a panel's scales, zeros and minimums, each as one row of float32."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from ullage_kernels.cpu.language.formats import widened
from ullage_kernels.cpu.language.pointers import F32, I64, emit_prefetch, primitive
from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.language.tiles import TileType, joined, shuffled
from ullage_kernels.cpu.language.transfers import read
from ullage_kernels.cpu.products.panels import HALF
from ullage_kernels.cpu.quantized.layout import Layout, Weights
from ullage_kernels.formats import Factor

_ROW = TileType(types.float32, 1, PANEL)
_LOOKAHEAD_BYTES = 512


def _load(builder: Any, layout: Layout, index: int, weights: Any, panel: Any, place: Any) -> Any:
    factor = layout.format.factors[index]
    if layout.looks_up:
        group, count = place, I64(layout.format.indexed_groups)
    elif factor.columns:
        columns, size = builder.extract_value(weights, Weights._fields.index("columns")), I64(factor.columns)
        group, count = (
            builder.udiv(place, size),
            builder.udiv(builder.add(columns, I64(factor.columns - 1)), size),
        )
    else:
        group, count = I64(0), I64(1)
    lanes = 2 if layout.is_shared(factor) else PANEL
    size_bytes = lanes * factor.dtype.itemsize
    offset = builder.mul(builder.add(builder.mul(panel, count), group), I64(size_bytes))
    address = builder.gep(builder.extract_value(weights, [Weights._fields.index("factors"), index]), [offset])
    for line in range(0, size_bytes, 64):
        emit_prefetch(builder, builder.gep(address, [I64(_LOOKAHEAD_BYTES + line)]))
    stored = read(builder, address, ir.IntType(8 * factor.dtype.itemsize), lanes)
    row = widened(builder, stored, str(factor.dtype).removeprefix("torch."))
    row = builder.bitcast(row, ir.VectorType(F32, lanes))
    return shuffled(builder, row, [0] * HALF + [1] * HALF) if layout.is_shared(factor) else row


def _load_all(builder: Any, layout: Layout, args: Any) -> tuple[Any, Any | None, Any | None]:
    """Emit the scale, any zero that is a factor, and any minimum."""
    format = layout.format
    rows = (_load(builder, layout, index, *args) for index in range(len(format.factors)))
    scale = reduce(builder.fmul, [next(rows) for _ in format.scales])
    zero = next(rows) if isinstance(format.zero, Factor) else None
    return scale, zero, reduce(builder.fmul, list(rows)) if format.minimums else None


@primitive
def load_factors(_: Any, weights: Any, panel: Any, place: Any) -> Any:
    """The scale, zero and minimum at a column. If the layout looks groups up, `place` is the group."""
    layout, result = weights[0].value, types.UniTuple(_ROW, 3)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scale, zero, minimum = _load_all(builder, layout, args)
        rows = scale, zero or _ROW.vector(layout.format.zero), minimum or _ROW.vector(0.0)
        return context.make_tuple(builder, result, [joined(builder, [row]) for row in rows])

    return result(weights, types.int64, types.int64), emit


@primitive
def load_scale_and_offset(_: Any, weights: Any, panel: Any, column: Any) -> Any:
    """With these, a value is scale * its integer from `load_quads` + offset."""
    layout, result = weights[0].value, types.UniTuple(_ROW, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scale, zero, minimum = _load_all(builder, layout, args)
        scale = builder.fmul(scale, _ROW.vector(layout.step))
        fixed = _ROW.vector(-layout.zero)
        offset = builder.fmul(scale, builder.fsub(fixed, zero) if zero else fixed)
        rows = scale, builder.fsub(offset, minimum) if minimum else offset
        return context.make_tuple(builder, result, [joined(builder, [row]) for row in rows])

    return result(weights, types.int64, types.int64), emit
