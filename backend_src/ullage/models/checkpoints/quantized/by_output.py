"""compressed-tensors, FP8, MXFP4 and NVFP4, whose codes lie in the order that the floats would.

The parts of stacked experts have the expert as a first axis, and those of a transposed matrix are transposed.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from ullage.models.checkpoints.quantized.grouped import GroupedPacking, covering, unpacked
from ullage.models.checkpoints.quantized.packing import Part, PartView, StoredMatrix
from ullage.models.checkpoints.quantized.parts import BYTE_SCALES, ceil_div
from ullage.models.checkpoints.weight_file import FLOAT_BYTES
from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows

Shape = tuple[int, ...]


class _ByOutput(GroupedPacking):
    def _parts(self, matrix: StoredMatrix, dtype: str, codes_shape: Shape) -> dict[str, Part]:
        scheme = self.scheme
        scale_dtypes = [stored for stored, held in BYTE_SCALES.items() if held == scheme.scale_dtype]
        return {
            "codes": Part(matrix.name + scheme.codes_suffix, [dtype], [codes_shape]),
            "scales": Part(
                matrix.name + scheme.scale_suffix, scale_dtypes or FLOAT_BYTES, self._factor_shapes(matrix)
            ),
        }

    def _order_part(self, matrix: StoredMatrix) -> Part:
        return Part(f"{matrix.name}_g_idx", ["I32"], [matrix.shape[-1:]], not self.scheme.activation_order)

    def _factor_shapes(self, matrix: StoredMatrix) -> list[Shape]:
        rows, groups = ceil_div(matrix.shape[0], self.scheme.group_rows), self.group_count(matrix.shape[-1])
        shapes = [_stored(matrix, rows, groups)]
        if not self.scheme.group_size:
            return [*shapes, (*_stack(matrix), rows), *_single_shapes(matrix)]
        is_modelopt_block = self.scheme.group_rows > 1 and not (matrix.expert or matrix.transposed)
        return [*shapes, (rows, 1, groups, 1)] if is_modelopt_block else shapes

    def _factor(self, matrix: StoredMatrix, part: PartView, rows: slice) -> Tensor:
        """A row for each of `rows`, from any of the `_factor_shapes`."""
        if not self.scheme.group_size and part.shape in _single_shapes(matrix):
            return _single(matrix, part, rows)
        if part.shape == (*_stack(matrix), matrix.shape[0]):
            return part[(*_place(matrix), rows)][:, None]
        blocks, _ = covering(rows, self.scheme.group_rows)
        values = _rows(matrix, part, blocks)
        if self.scheme.group_rows == 1:
            return values
        return values.index_select(
            0, torch.arange(rows.start, rows.stop) // self.scheme.group_rows - blocks.start
        )

    def _signed_zeros(self, matrix: StoredMatrix, part: PartView, rows: slice) -> Tensor:
        zeros, middle = self._factor(matrix, part, rows).float(), 2 ** (self.bits - 1)
        if not ((-middle <= zeros) & (zeros < middle)).all():
            raise ValueError(f"a zero point does not fit {self.bits} bits. Quantise the model again")
        return (zeros if self.scheme.codes == "e4m3" else zeros + middle).to(torch.uint8)


class Bytes(_ByOutput):
    """FP8, or signed 8-bit integers."""

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        dtype = "F8_E4M3" if self.scheme.codes == "e4m3" else "I8"
        zeros = Part(f"{matrix.name}_zero_point", [dtype], self._factor_shapes(matrix), self.scheme.symmetric)
        return self._parts(matrix, dtype, matrix.stored_shape) | {
            "zeros": zeros,
            "order": self._order_part(matrix),
        }

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        codes = _rows(matrix, parts["codes"], rows).view(torch.uint8)
        if self.scheme.codes == "uint8":
            codes = codes ^ 0x80
        elif (codes & 0x7F).max() == 0x7F:
            raise ValueError("a weight is not a number. Download or quantise the model again")
        zeros = self._signed_zeros(matrix, parts["zeros"], rows) if "zeros" in parts else None
        return self.checked(codes, [self._factor(matrix, parts["scales"], rows)], zeros, parts.get("order"))


class Words(_ByOutput):
    """compressed-tensors' `pack-quantized`: 32-bit words of neighbouring inputs, offset to be unsigned."""

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        codes_shape = _stored(matrix, matrix.shape[0], ceil_div(matrix.shape[-1], self.per_word))
        # Zeros are packed along the outputs, but not those of a tensor or of blocks, nor by early versions.
        zero_shapes = [self._packed_zeros_shape(matrix), *self._factor_shapes(matrix)]
        return self._parts(matrix, "I32", codes_shape) | {
            "zeros": Part(f"{matrix.name}_zero_point", ["I32", "I8"], zero_shapes, self.scheme.symmetric),
            "order": self._order_part(matrix),
            "shape": Part(f"{matrix.name}_shape", ["I32", "I64"], [(2,), (3,)], optional=True),
        }

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        codes = unpacked(_rows(matrix, parts["codes"], rows), self.bits)[:, : matrix.shape[1]]
        zeros = self._zeros(matrix, parts["zeros"], rows) if "zeros" in parts else None
        return self.checked(codes, [self._factor(matrix, parts["scales"], rows)], zeros, parts.get("order"))

    def _packed_zeros_shape(self, matrix: StoredMatrix) -> Shape:
        return _stored(matrix, ceil_div(matrix.shape[0], self.per_word), self.group_count(matrix.shape[-1]))

    def _zeros(self, matrix: StoredMatrix, part: PartView, rows: slice) -> Tensor:
        if part.shape == self._packed_zeros_shape(matrix):
            words, within = covering(rows, self.per_word)
            if (packed := _rows(matrix, part, words)).dtype == torch.int32:
                return unpacked(packed.T, self.bits).T[within]
            if part.shape not in self._factor_shapes(matrix):
                raise ValueError("its zero points have the shape of packed ones, but are not 32-bit words")
        return self._signed_zeros(matrix, part, rows)


class Fp4(_ByOutput):
    """Two codes in a byte. MXFP4's scales are powers of two. NVFP4's are FP8, under one for the tensor."""

    def format(self, column_count: int) -> QuantizedFormat:
        format = super().format(column_count)
        return (
            replace(format, scales=(*format.scales, Factor(torch.float32, 0))) if self._is_nvfp4 else format
        )

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        matrix, rows, columns = self._oriented(matrix), matrix.shape[0], matrix.shape[-1]
        if self.scheme.codes_suffix == "_blocks":
            return self._parts(matrix, "U8", (*_stack(matrix), rows, self.group_count(columns), 16))
        parts = self._parts(matrix, "U8", _stored(matrix, rows, ceil_div(columns, 2)))
        if self._is_nvfp4:
            suffix = "_global_scale" if self._divides else f"{self.scheme.scale_suffix}_2"
            parts["tensor scale"] = Part(matrix.name + suffix, FLOAT_BYTES, _single_shapes(matrix))
        return parts

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        matrix = self._oriented(matrix)
        codes = unpacked(_rows(matrix, parts["codes"], rows), 4)[:, : matrix.shape[1]]
        scales = [self._factor(matrix, parts["scales"], rows)]
        if self._is_nvfp4:
            whole = _single(matrix, parts["tensor scale"], rows).float()
            scales.append(whole.reciprocal() if self._divides else whole)
        return self.checked(codes, scales)

    @property
    def _is_nvfp4(self) -> bool:
        return self.scheme.scale_dtype == "float8_e4m3fn"

    @property
    def _divides(self) -> bool:
        """compressed-tensors stores the reciprocal of the tensor's scale."""
        return self.scheme.codes_suffix == "_packed"

    def _oriented(self, matrix: StoredMatrix) -> StoredMatrix:
        """gpt-oss's blocks are by output, though its floats are transposed."""
        return replace(matrix, transposed=False) if self.scheme.codes_suffix == "_blocks" else matrix


def _stack(matrix: StoredMatrix) -> Shape:
    return matrix.expert[1:] if matrix.expert else ()


def _place(matrix: StoredMatrix) -> Shape:
    return matrix.expert[:1] if matrix.expert else ()


def _stored(matrix: StoredMatrix, rows: int, columns: int) -> Shape:
    return (*_stack(matrix), *((columns, rows) if matrix.transposed else (rows, columns)))


def _rows(matrix: StoredMatrix, part: PartView, rows: slice) -> Tensor:
    if matrix.transposed:
        return part[(*_place(matrix), slice(None), rows)].T
    return part[(*_place(matrix), rows)].flatten(1)


def _single_shapes(matrix: StoredMatrix) -> list[Shape]:
    """Of one number for the tensor, or for each expert in it."""
    return list(dict.fromkeys((*stack, *[1] * ones) for stack in ((), _stack(matrix)) for ones in range(3)))


def _single(matrix: StoredMatrix, part: PartView, rows: slice) -> Tensor:
    value = part[_place(matrix) if prod(part.shape) > 1 else ()]
    return value.reshape(1, 1).repeat(rows.stop - rows.start, 1)
