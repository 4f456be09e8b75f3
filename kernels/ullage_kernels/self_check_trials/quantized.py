"""Quantised weights in which reading any wrong factor shows."""

from dataclasses import replace

import torch

from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows, random_rows


def varied_rows(
    format: QuantizedFormat, shape: tuple[int, int], deviation: float, generator: torch.Generator
) -> QuantizedRows:
    """Beyond `random_rows`, blocks of rows differ, as do the tables of groups, and scales have either sign.

    These are a whole matrix, from its first row.
    """
    rows = random_rows(format, shape, deviation, generator)
    finest, factors = format.scales[0], list(rows.factors)
    if finest.dtype != torch.uint8:
        choices = torch.tensor([1, 0.5] if finest.dtype == torch.float8_e8m0fnu else [1, 0.5, -1, -0.5])
        drawn = choices[torch.randint(len(choices), factors[0].shape, generator=generator)]
        changes = drawn[torch.arange(shape[0]) // finest.rows]
        # A minimum follows its scale, so that the values keep their mean.
        for index in (0, -len(format.minimums)) if format.minimums else (0,):
            factors[index] = (factors[index].float() * changes).to(factors[index].dtype)
    groups = None if rows.groups is None else rows.groups[torch.randperm(shape[1], generator=generator)]
    return replace(rows, factors=tuple(factors), groups=groups)
