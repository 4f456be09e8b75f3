"""How a quantised matrix is held and multiplied. A kernel is compiled once for each `Layout`.

Like a float matrix it is in panels, with a row in each lane:

    codes     int32 [panels, words, PANEL], with `format.bits` words for each run of 32 columns
    a factor  [panels, groups, PANEL], or [panels, groups, 2] if each half of a panel shares it

Byte b of a word belongs to column b of a quad, which is four neighbouring columns: what a dot product
instruction takes from a lane. With 8 bits a word is one quad. With fewer, a run's first four words hold the
low four bits of two quads each, and the others the higher bits of four or eight quads, the first lowest.
e4m3 codes are never multiplied as integers, and are bytes `[panels, columns, PANEL]` in the same memory.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ullage_kernels.cpu.language.dots import TAKES_UNSIGNED
from ullage_kernels.cpu.language.pointers import Bytes, Ints
from ullage_kernels.cpu.language.specializing import Constants
from ullage_kernels.cpu.language.target import HAS_VNNI, IS_ZEN, PANEL
from ullage_kernels.cpu.products.panels import HALF
from ullage_kernels.formats import Factor, QuantizedFormat
from ullage_kernels.row_major import padded_columns

QUAD = 4
RUN = 32
MOST_FACTORS = 5
E2M1_ZERO = 12  # twice an e2m1 value, plus this, is a whole number from 0 to 24
_LARGEST_DECODED_GROUP = 64


@dataclass(frozen=True)
class Layout:
    format: QuantizedFormat
    rounds: bool  # x is rounded to 8 bits, and multiplied by the codes as integers
    group: int  # columns that are taken together. They have the same factors, unless `looks_up`
    shares_rows: bool  # each half of a panel lies within a group of rows

    @property
    def is_sorted(self) -> bool:
        """The columns are held in the order of their indexed groups. The table gives each one's origin."""
        return bool(self.format.indexed_groups) and self.rounds

    @property
    def looks_up(self) -> bool:
        """The columns are in their own order. The table gives each one's group."""
        return bool(self.format.indexed_groups) and not self.rounds

    @property
    def integer_bits(self) -> int:
        """Of the integers that stand for the codes in a dot product."""
        return 5 if self.format.codes == "e2m1" else self.format.bits

    @property
    def is_signed(self) -> bool:
        """The integers are the codes less 128."""
        return self.integer_bits == 8 and not TAKES_UNSIGNED

    @property
    def step(self) -> float:
        """What a difference of 1 in the integers stands for, before the scales."""
        return 0.5 if self.format.codes == "e2m1" else 1.0

    @property
    def zero(self) -> int:
        """The integer that stands for 0, before any zero that is a factor."""
        if self.format.codes == "e2m1":
            return E2M1_ZERO
        return (self.format.zero if isinstance(self.format.zero, int) else 0) - 128 * self.is_signed

    @property
    def largest_input(self) -> int:
        """x is rounded to this and its negative at most. With narrow codes, x plus a code fits in a byte."""
        return 127 if self.integer_bits > 5 else 128 - 2 ** (self.integer_bits - 1)

    @property
    def uses_winograd(self) -> bool:
        """Several tokens are multiplied by Winograd's method."""
        return IS_ZEN and HAS_VNNI and self.integer_bits <= 5 and self.group == RUN

    @property
    def has_offsets(self) -> bool:
        """What a code of 0 stands for is not a fixed multiple of the scale."""
        return isinstance(self.format.zero, Factor) or bool(self.format.minimums)

    @property
    def group_words(self) -> int:
        """The size of a group's codes in a panel."""
        return self.group * self.format.bits * PANEL // RUN

    @property
    def group_values(self) -> int:
        return self.group * PANEL

    @property
    def quads(self) -> int:
        return self.group // QUAD

    @property
    def record_words(self) -> int:
        """The size of a group of x once it is rounded: see `rounding`."""
        return self.quads + 2 + self.uses_winograd

    def is_shared(self, factor: Factor) -> bool:
        return self.shares_rows and factor.rows > 1


class Weights(NamedTuple):
    """A matrix or a stack, as a kernel is given it."""

    layout: Constants
    codes: Ints
    factors: tuple[Bytes, Bytes, Bytes, Bytes, Bytes]
    table: Ints  # [matrices, columns], for indexed groups
    columns: int
    panel_words: int


@cache
def layout_of(format: QuantizedFormat, columns: int, gate_count: int, may_round: bool) -> Layout:
    finest = format.scales[0].columns
    is_uneven = format.indexed_groups and format.indexed_groups * finest != columns
    rounds = may_round and format.codes != "e4m3" and not is_uneven
    group = math.gcd(finest, padded_columns(columns), RUN if rounds else _LARGEST_DECODED_GROUP)
    is_shared = any(factor.rows > 1 for factor in format.factors) and gate_count % HALF == 0
    return Layout(format, rounds, group, is_shared)
