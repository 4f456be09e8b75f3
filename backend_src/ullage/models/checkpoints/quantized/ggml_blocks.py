"""GGUF's blocks. A block holds the factors and then the codes of 32 or 256 neighbours in a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ullage.config.quantization import Scheme
from ullage.models.checkpoints.quantized.packing import Part, PartView, StoredMatrix
from ullage_kernels.formats import Codes, Factor, QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows

_Unpacked = tuple[Tensor, ...]
"""The codes of some blocks and then each of the format's factors, with a row for each block."""


@dataclass(frozen=True)
class _BlockType:
    field_bytes: tuple[int, ...]
    unpack: Callable[..., _Unpacked]  # given a uint8 [blocks, bytes] for each field
    scales: tuple[Factor, ...]
    zero: int = 0
    minimums: tuple[Factor, ...] = ()

    @property
    def size(self) -> int:
        return self.scales[-1].columns


class GgmlBlocks:
    def __init__(self, scheme: Scheme) -> None:
        self._name, self._type = scheme.packing, _BLOCK_TYPES[scheme.packing]
        self._codes = cast(Codes, scheme.codes)

    def format(self, column_count: int) -> QuantizedFormat:
        kind = self._type
        return QuantizedFormat(codes=self._codes, scales=kind.scales, zero=kind.zero, minimums=kind.minimums)

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        *rows, columns = matrix.stored_shape
        row_bytes = -(-columns // self._type.size) * sum(self._type.field_bytes)
        return {"blocks": Part(matrix.name, [self._name], [(*rows, row_bytes)])}

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        if matrix.shape[1] % self._type.size:
            raise ValueError(f"the model's rows of {matrix.shape[1]} are not whole {self._name} blocks")
        stored = parts["blocks"][(matrix.expert[0], rows) if matrix.expert else rows]
        fields = stored.reshape(-1, sum(self._type.field_bytes)).split(list(self._type.field_bytes), dim=1)
        codes, *factors = (each.reshape(len(stored), -1) for each in self._type.unpack(*fields))
        return QuantizedRows(self.format(matrix.shape[1]), codes, tuple(factors))


def _bit_fields(packed: Tensor, bits: int, run_bytes: int) -> Tensor:
    """Each run of bytes gives the lowest field of every byte, then the next of every byte, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return ((packed.unflatten(1, (-1, 1, run_bytes)) >> shifts) & (2**bits - 1)).flatten(1)


def _half(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return _bit_fields(low, 4, 16) | _bit_fields(high, 1, 1) << 4


def _q8_0(scale: Tensor, codes: Tensor) -> _Unpacked:
    return codes ^ 0x80, _half(scale)


def _q4_0(scale: Tensor, codes: Tensor) -> _Unpacked:
    return _bit_fields(codes, 4, 16), _half(scale)


def _q4_1(scale: Tensor, offset: Tensor, codes: Tensor) -> _Unpacked:
    return _bit_fields(codes, 4, 16), _half(scale), -_half(offset)


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> _Unpacked:
    return _five_bits(high, low), _half(scale)


def _q5_1(scale: Tensor, offset: Tensor, high: Tensor, low: Tensor) -> _Unpacked:
    return _five_bits(high, low), _half(scale), -_half(offset)


def _q4_k(scale: Tensor, minimum: Tensor, six_bits: Tensor, codes: Tensor) -> _Unpacked:
    # The first four scales and minimums have a byte each. Its top two bits belong to one of the last four.
    scales, minimums, nibbles = six_bits.split(4, dim=1)
    group_scales = torch.cat([scales & 63, nibbles & 15 | scales >> 6 << 4], dim=1)
    group_minimums = torch.cat([minimums & 63, nibbles >> 4 | minimums >> 6 << 4], dim=1)
    return _bit_fields(codes, 4, 32), group_scales, _half(scale), group_minimums, _half(minimum)


def _q5_k(scale: Tensor, minimum: Tensor, six_bits: Tensor, high: Tensor, low: Tensor) -> _Unpacked:
    codes, *factors = _q4_k(scale, minimum, six_bits, low)
    return codes | _bit_fields(high, 1, 32) << 4, *factors


def _q6_k(low: Tensor, high: Tensor, group_scales: Tensor, scale: Tensor) -> _Unpacked:
    codes = _bit_fields(low, 4, 64) | _bit_fields(high, 2, 32) << 4
    return codes, group_scales.view(torch.int8), _half(scale)


_PLAIN = (Factor(torch.float16, 32),)
_NESTED = (Factor(torch.uint8, 32), Factor(torch.float16, 256))
_SIGNED = (Factor(torch.int8, 16), Factor(torch.float16, 256))
_BLOCK_TYPES = {
    "Q4_0": _BlockType((2, 16), _q4_0, _PLAIN, zero=8),
    "Q4_1": _BlockType((2, 2, 16), _q4_1, _PLAIN, minimums=_PLAIN),
    "Q4_K": _BlockType((2, 2, 12, 128), _q4_k, _NESTED, minimums=_NESTED),
    "Q5_0": _BlockType((2, 4, 16), _q5_0, _PLAIN, zero=16),
    "Q5_1": _BlockType((2, 2, 4, 16), _q5_1, _PLAIN, minimums=_PLAIN),
    "Q5_K": _BlockType((2, 2, 12, 32, 128), _q5_k, _NESTED, minimums=_NESTED),
    "Q6_K": _BlockType((128, 64, 16, 2), _q6_k, _SIGNED, zero=32),
    "Q8_0": _BlockType((2, 32), _q8_0, _PLAIN, zero=128),
}
