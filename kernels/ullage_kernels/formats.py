"""How a matrix holds its values. Every kernel set takes every format, in a layout of its own."""

from dataclasses import dataclass
from typing import Literal

import torch

Codes = Literal["uint4", "uint5", "uint6", "uint8", "e2m1", "e4m3"]
"""Whole numbers, or small floats: OCP's FP4, and the FP8 that has NaN and no infinity."""

CODE_BITS: dict[Codes, int] = {"uint4": 4, "uint5": 5, "uint6": 6, "uint8": 8, "e2m1": 4, "e4m3": 8}
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's fourth bit is its sign
SMALLEST_GROUP = 16


@dataclass(frozen=True)
class Factor:
    """One number for each group of neighbouring values. The last group of a row may be short."""

    dtype: torch.dtype  # float32, float16, bfloat16, float8_e4m3fn, float8_e8m0fnu, int8 or uint8
    columns: int  # in a group: a multiple of SMALLEST_GROUP, or 0 for the whole row
    rows: int = 1  # in a group: 1, or a power of two from SMALLEST_GROUP on. A set may hold each row's apart


@dataclass(frozen=True, kw_only=True)
class QuantizedFormat:
    """value = (code - zero) * the product of `scales` - the product of `minimums`, if there are any.

    `scales` has one or two factors, the finer first, and its groups are whole numbers of the finer's. A
    `zero` that is a factor is uint8, and it and `minimums` have the groups of `scales`. Float codes have
    neither.

    With `indexed_groups`, as GPTQ's activation order leaves them, a row has that many groups, and a table
    says which one each column is in. There is then one scale. Its `columns` is how many columns a group has
    if the matrix holds `indexed_groups * columns` of them. A rank's share has fewer, and uneven groups.
    """

    codes: Codes
    scales: tuple[Factor, ...]
    zero: int | Factor = 0
    minimums: tuple[Factor, ...] = ()
    indexed_groups: int = 0

    @property
    def bits(self) -> int:
        return CODE_BITS[self.codes]

    @property
    def factors(self) -> tuple[Factor, ...]:
        """In the order in which their tensors are kept."""
        zeros = (self.zero,) if isinstance(self.zero, Factor) else ()
        return (*self.scales, *zeros, *self.minimums)

    def group_count(self, factor: Factor, columns: int) -> int:
        return self.indexed_groups or (-(-columns // factor.columns) if factor.columns else 1)


MatrixFormat = torch.dtype | QuantizedFormat
"""float32, float16 and bfloat16 are held as they are."""
