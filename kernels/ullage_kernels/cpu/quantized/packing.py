"""Puts a quantised matrix into the layout that `layout` describes. This runs on the host, at load."""

import torch
from torch import Tensor
from torch.nn import functional

from ullage_kernels.cpu.language.target import PANEL
from ullage_kernels.cpu.products.panels import HALF, place
from ullage_kernels.cpu.quantized.layout import RUN, Layout
from ullage_kernels.operands import Matrix
from ullage_kernels.quantized_rows import QuantizedRows
from ullage_kernels.row_major import padded_columns
from ullage_kernels.scratch import Reserve

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def reserve_panels(
    reserve: Reserve, name: str, shape: tuple[int, ...], layout: Layout
) -> tuple[Tensor, tuple[Tensor, ...], Tensor | None]:
    """A matrix's codes, factors and table."""
    *stack, rows, columns = shape
    format, panels = layout.format, (*stack, -(-rows // PANEL))
    codes = reserve(name, (*panels, padded_columns(columns) // RUN * format.bits, PANEL), torch.int32)
    factors = tuple(
        reserve(
            f"{name}.factors",
            (*panels, format.group_count(factor, columns), 2 if layout.is_shared(factor) else PANEL),
            factor.dtype,
        )
        for factor in format.factors
    )
    table = reserve(f"{name}.groups", (*stack, columns), torch.int32) if format.indexed_groups else None
    return codes, factors, table


def write_rows(matrix: Matrix, layout: Layout, first_row: int, rows: QuantizedRows) -> None:
    panels, lanes = place(torch.arange(first_row, first_row + len(rows)), matrix.gate_count, False)
    codes = rows.codes
    if matrix.groups is not None and rows.groups is not None:
        matrix.groups.copy_(rows.groups.argsort(stable=True) if layout.is_sorted else rows.groups)
        if layout.is_sorted:
            codes = codes.gather(1, matrix.groups.long().expand_as(codes))
    codes = functional.pad(codes, (0, -matrix.columns % RUN)).contiguous()
    if layout.format.codes == "e4m3":
        target = matrix.values.view(torch.uint8).view(len(matrix.values), -1, PANEL)
        target[panels, :, lanes] = codes
    else:
        matrix.values[panels, :, lanes] = _words(codes, layout.format.bits)
    for factor, target, values in zip(layout.format.factors, matrix.factors, rows.factors, strict=True):
        bits = _INTEGERS[values.itemsize]  # torch cannot index every dtype of 8 bits
        target.view(bits)[panels, :, lanes // HALF if layout.is_shared(factor) else lanes] = values.view(bits)


def _words(codes: Tensor, bits: int) -> Tensor:
    quads = codes.flatten().view(torch.int32).view(len(codes), -1, 8)
    if bits == 4:
        quads = _side_by_side(quads, 4)
    elif bits < 8:
        low, high = quads & 0x0F0F_0F0F, quads >> 4 & 0x0F0F_0F0F
        quads = torch.cat([_side_by_side(low, 4), _side_by_side(high, bits - 4)], dim=2)
    return quads.flatten(1)


def _side_by_side(quads: Tensor, bits: int) -> Tensor:
    """Merge as many neighbouring quads of fields as fit in a word."""
    count = 8 // bits
    words = quads[..., ::count]
    for index in range(1, count):
        words = words.add(quads[..., index::count], alpha=1 << index * bits)
    return words
