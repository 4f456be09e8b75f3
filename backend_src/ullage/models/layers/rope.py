"""The tables, with a row for each position, that the kernels rotate and scale queries and keys by."""

import math

import torch
from torch import Tensor

from ullage.config.layers import QueryScale, Rope

_SLAB_ROWS = 1024


def fill_rope_table(table: Tensor, rope: Rope) -> None:
    """Angles are rounded to float32, as they were in training. No row depends on the table's length."""
    size = table.shape[1]
    frequencies = 1.0 / rope.theta ** (torch.arange(0, size, 2).float() / size) / torch.tensor(rope.divisors)
    for first in range(0, len(table), _SLAB_ROWS):
        angles = torch.outer(torch.arange(first, first + _SLAB_ROWS).float(), frequencies).double()
        slab = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude
        rows = table[first : first + _SLAB_ROWS]
        rows.copy_(slab[: len(rows)].float())


def fill_query_scales(table: Tensor, scale: QueryScale) -> None:
    counts = torch.arange(1, len(table) + 1, dtype=torch.float64)
    if scale.kind == "log":
        factors = (counts.log() / math.log(scale.length)).clamp(min=1)
    else:
        factors = 1 + scale.gain * (counts / scale.length).ceil().log()
    table.copy_(factors.float())
