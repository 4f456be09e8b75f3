"""One GPU's memory, read from the driver so that what torch cannot see is counted too."""

import torch
from torch import Tensor

from ullage.memory.device import DeviceMemory, ShortOfMemoryError
from ullage.memory.sizing import CUDA_CONTEXT_BYTES
from ullage.messages.plan import format_bytes
from ullage_kernels.gpu.launch import compiled_variant_count


class CudaMemory(DeviceMemory):
    def __init__(self, index: int, utilization: float, limit_bytes: int | None) -> None:
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self._free_at_start_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        self._cap_bytes = min(int(utilization * total_bytes), limit_bytes or total_bytes)

    def allocate(self, byte_count: int) -> Tensor:
        try:
            return torch.zeros(byte_count, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError as error:
            raise ShortOfMemoryError(
                f"{self.device} could not give {format_bytes(byte_count)}: another process took memory while "
                "the model was loading. Load it again, or lower `gpu_memory_utilization`."
            ) from error

    def allocate_staging(self, byte_count: int) -> Tensor:
        return torch.zeros(byte_count, dtype=torch.uint8, pin_memory=True)

    def used_bytes(self) -> int:
        # The driver cannot be asked before the context exists, so the context's own size is an estimate.
        # A neighbour that grows meanwhile is charged to us, which errs on the safe side.
        taken_bytes = self._free_at_start_bytes - self._free_bytes()
        return CUDA_CONTEXT_BYTES + max(taken_bytes, torch.cuda.memory_reserved(self.device))

    def budget_bytes(self) -> int:
        return min(self._cap_bytes, self.used_bytes() + self._free_bytes())

    def release_unused(self) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()

    def allocation_count(self) -> int:
        return int(torch.cuda.memory_stats(self.device).get("allocation.all.allocated", 0))

    def compilation_count(self) -> int:
        return compiled_variant_count()

    def _free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]
