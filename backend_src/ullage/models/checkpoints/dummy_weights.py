"""Random weights, to measure speed and memory without a download."""

import zlib
from collections.abc import Iterable
from functools import cache

import torch

from ullage.models.checkpoints.loader import SLAB_ELEMENTS, WeightSlice, slabs
from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows, random_rows

_DEVIATION = 0.02


def fill_randomly(slices: Iterable[WeightSlice], dtype: torch.dtype, *, norm_weight: float) -> None:
    """The same values on every start. Each slab is a window on one pool, so an 8B model takes seconds."""
    pool = torch.randn(2 * SLAB_ELEMENTS, generator=torch.Generator().manual_seed(0))
    pool = pool.mul_(_DEVIATION).to(dtype)

    @cache
    def quantized_pool(format: QuantizedFormat, width: int) -> QuantizedRows:
        shape = (2 * max(SLAB_ELEMENTS // width, 1), width)
        return random_rows(format, shape, _DEVIATION, torch.Generator().manual_seed(0))

    for part in slices:
        width = len(part.columns)
        is_norm_weight = len(part.shape) == 1 and part.name.endswith(".weight")
        for offset, rows in slabs(part.rows, width):
            label = f"{part.name}{part.expert or ''} {rows.start} {part.columns.start}"
            start = zlib.crc32(label.encode()) % SLAB_ELEMENTS
            if isinstance(part.held_format, QuantizedFormat):
                part.write(offset, quantized_pool(part.held_format, width)[start // width :][: len(rows)])
            else:
                slab = pool[start : start + len(rows) * width].view(len(rows), width)
                part.write(offset, slab + norm_weight if is_norm_weight else slab)
