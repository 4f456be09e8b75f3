"""The int8 weight format that every kernel set shares: one float16 scale per group of columns in a row."""

import torch
from torch import Tensor
from torch.nn import functional

GROUP_SIZE = 32


def group_count(columns: int) -> int:
    return -(-columns // GROUP_SIZE)


def quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values shaped as `rows`, and float16 scales `[rows, groups]`."""
    columns = rows.shape[1]
    groups = functional.pad(rows.float(), (0, -columns % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    scales = (groups.abs().amax(dim=2) / 127).half()
    divisors = torch.where(scales == 0, 1.0, scales.float())
    values = (groups / divisors[..., None]).round_().clamp_(-127, 127).to(torch.int8)
    return values.flatten(1)[:, :columns], scales
