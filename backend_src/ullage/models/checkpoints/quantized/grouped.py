"""What the packings of safetensors files share: a scale for each group, and perhaps a zero and an order."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ullage.config.quantization import Scheme
from ullage.models.checkpoints.quantized.packing import PartView
from ullage.models.checkpoints.quantized.parts import ceil_div, codes_per_word, group_count
from ullage_kernels import row_major
from ullage_kernels.formats import CODE_BITS, Codes, Factor, QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows


@dataclass(frozen=True)
class GroupedPacking:
    scheme: Scheme

    @property
    def bits(self) -> int:
        return CODE_BITS[cast(Codes, self.scheme.codes)]

    @property
    def per_word(self) -> int:
        return codes_per_word(self.scheme)

    def group_count(self, column_count: int) -> int:
        return group_count(self.scheme, column_count)

    def format(self, column_count: int) -> QuantizedFormat:
        scheme = self.scheme
        middle = 2 ** (self.bits - 1) if scheme.codes.startswith("uint") else 0
        return QuantizedFormat(
            codes=cast(Codes, scheme.codes),
            scales=(Factor(getattr(torch, scheme.scale_dtype), scheme.group_size, scheme.group_rows),),
            zero=middle if scheme.symmetric else Factor(torch.uint8, scheme.group_size, scheme.group_rows),
            indexed_groups=self.group_count(column_count) if scheme.activation_order else 0,
        )

    def checked(
        self, codes: Tensor, scales: list[Tensor], zeros: Tensor | None = None, order: PartView | None = None
    ) -> QuantizedRows:
        format = self.format(codes.shape[1])
        factors = [each.view(factor.dtype) for each, factor in zip(scales, format.scales, strict=True)]
        if isinstance(format.zero, Factor):
            assert zeros is not None
            factors.append(zeros)
        elif zeros is not None and (zeros != format.zero).any():
            raise ValueError(
                "it is symmetric, but its zero points are not the middle code. Check that the config is "
                "these weights' own, and for GPTQ its checkpoint_format"
            )
        groups = None if order is None else self._groups(order[:].int())
        return QuantizedRows(format, codes, tuple(factors), groups)

    def _groups(self, table: Tensor) -> Tensor | None:
        size = self.scheme.group_size or len(table)
        in_order = torch.arange(len(table), dtype=torch.int32) // size
        if (table == -1).all():  # as compressed-tensors leaves a table that was never computed
            table = in_order
        if not (table.equal(in_order) or table.sort().values.equal(in_order)):
            raise ValueError(
                f"its g_idx does not put {size} columns in each of the groups 0 to {int(in_order[-1])}. "
                "Download or quantise the model again"
            )
        if not (self.scheme.activation_order or table.equal(in_order)):
            raise ValueError(
                "its g_idx reorders the columns, which the config does not say. Set desc_act to true and "
                'static_groups to false there, or for compressed-tensors actorder to "group"'
            )
        return table if self.scheme.activation_order else None


def unpacked(packed: Tensor, bits: int) -> Tensor:
    """The codes in each row of bytes or words, from the lowest bits up."""
    octets = packed.flatten().contiguous().view(torch.uint8).view(len(packed), -1)
    return octets if bits == 8 else row_major.unpacked(octets, bits)


def covering(rows: slice, size: int) -> tuple[slice, slice]:
    """The runs of `size` rows that hold these rows, and where in those runs they are."""
    skipped = rows.start % size
    runs = slice(rows.start // size, ceil_div(rows.stop, size))
    return runs, slice(skipped, skipped + rows.stop - rows.start)
