"""The tensors behind the KV blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ullage.memory.device import DeviceMemory
from ullage_kernels.interface import Bounds


@dataclass(frozen=True)
class PoolShape:
    layer_count: int
    bounds: Bounds

    @property
    def block_bytes(self) -> int:
        """One block's keys and values in every layer of one rank."""
        bounds = self.bounds
        elements = 2 * self.layer_count * bounds.kv_head_count * bounds.block_size * bounds.head_size
        return elements * bounds.kv_dtype.itemsize

    def allocate(self, block_count: int, memory: DeviceMemory) -> list[Tensor]:
        """One cache per layer, holding `block_count` blocks and the spare one."""
        bounds = self.bounds
        pool = memory.allocate((block_count + 1) * self.block_bytes).view(bounds.kv_dtype)
        return list(torch.unbind(pool.view(self.layer_count, 2, block_count + 1, bounds.kv_head_count, -1)))
