"""Rows of a quantised matrix on the host, between a checkpoint's packing and a kernel set's."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ullage_kernels.formats import E2M1_MAGNITUDES, Factor, QuantizedFormat

_E2M1 = (*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES))


@dataclass(frozen=True)
class QuantizedRows:
    """Its tensors may have any strides. Rows that share a factor each have their own copy of it."""

    format: QuantizedFormat
    codes: Tensor  # uint8 [rows, columns]
    factors: tuple[Tensor, ...]  # [rows, groups] for each of `format.factors`, in its dtype
    groups: Tensor | None = None  # int32 [columns], with `format.indexed_groups`

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantizedRows":
        return replace(self, codes=self.codes[rows], factors=tuple(each[rows] for each in self.factors))

    def narrowed(self, columns: range, format: QuantizedFormat) -> "QuantizedRows":
        """A run of the columns, in a format whose groups each lie within one of this format's."""
        run = slice(columns.start, columns.stop)
        if self.groups is not None:
            return QuantizedRows(format, self.codes[:, run], self.factors, self.groups[run])

        def regrouped(old: Factor, new: Factor, values: Tensor) -> Tensor:
            if not old.columns:
                return values
            return values.index_select(1, torch.tensor(columns[:: new.columns]) // old.columns)

        factors = map(regrouped, self.format.factors, format.factors, self.factors)
        return QuantizedRows(format, self.codes[:, run], tuple(factors))

    def widened(self, column_count: int) -> "QuantizedRows":
        """With columns of zeros at the end. A format with minimums must end on a whole group."""
        format, held_count = self.format, self.codes.shape[1]
        if held_count == column_count:
            return self

        def extended(factor: Factor, values: Tensor) -> Tensor:
            result = torch.zeros(len(self), format.group_count(factor, column_count), dtype=values.dtype)
            result[:, : values.shape[1]] = values
            return result

        factors = tuple(map(extended, format.factors, self.factors))
        wide = QuantizedRows(format, self.codes.new_empty(len(self), column_count), factors)
        zero = format.zero
        wide.codes[:] = wide._spread(zero, factors[len(format.scales)]) if isinstance(zero, Factor) else zero
        wide.codes[:, :held_count] = self.codes
        return wide

    def dequantized(self) -> Tensor:
        """The values, in float32. This is the definition of every format."""
        format, spread = self.format, map(self._spread, self.format.factors, self.factors)
        scale = math.prod(next(spread) for _ in format.scales)
        zero = next(spread) if isinstance(format.zero, Factor) else format.zero
        values = (_decoded(self.codes, format) - zero) * scale
        return values - math.prod(spread) if format.minimums else values

    def _spread(self, factor: Factor, values: Tensor) -> Tensor:
        if self.groups is not None:
            return values.float()[:, self.groups.long()]
        if not factor.columns:
            return values.float()
        return values.float().repeat_interleave(factor.columns, dim=1)[:, : self.codes.shape[1]]


def random_rows(
    format: QuantizedFormat, shape: tuple[int, int], deviation: float, generator: torch.Generator
) -> QuantizedRows:
    """Codes and factors of every kind, whose values have a mean near 0 and about that deviation.

    Factors that rows share are the same in all the rows, and the table of groups is the same in every call.
    """
    rows, columns = shape
    codes = torch.randint(2**format.bits, shape, dtype=torch.uint8, generator=generator)
    if format.codes == "e4m3":
        codes -= ((codes & 0x7F) == 0x7F).to(torch.uint8)  # NaN
    middle = 2 ** (format.bits - 1)
    code_deviation = {"e2m1": 2.9, "e4m3": 100.0}.get(format.codes, middle / math.sqrt(3))

    def around(factor: Factor, mean: float) -> Tensor:
        drawn = (1 if factor.rows > 1 else rows, format.group_count(factor, columns))
        source = generator if factor.rows == 1 else torch.Generator().manual_seed(0)
        return (mean * (0.75 + torch.rand(drawn, generator=source) / 2)).to(factor.dtype).expand(rows, -1)

    def product(factors: tuple[Factor, ...], mean: float) -> list[Tensor]:
        means = (mean,) if len(factors) == 1 else (32, mean / 32)
        return list(map(around, factors, means))

    scale = deviation / code_deviation
    zeros = [around(format.zero, middle)] if isinstance(format.zero, Factor) else []
    factors = (*product(format.scales, scale), *zeros, *product(format.minimums, scale * middle))
    if not format.indexed_groups:
        return QuantizedRows(format, codes, factors)
    size = format.scales[0].columns
    order = torch.randperm(format.indexed_groups * size, generator=torch.Generator().manual_seed(0))
    return QuantizedRows(format, codes, factors, (order[:columns] // size).int())


def _decoded(codes: Tensor, format: QuantizedFormat) -> Tensor:
    if format.codes == "e2m1":
        return torch.tensor(_E2M1)[codes.long()]
    return (codes.view(torch.float8_e4m3fn) if format.codes == "e4m3" else codes).float()
