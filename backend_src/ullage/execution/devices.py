"""Chooses the device that a rank runs on."""

import torch

from ullage.config.limits import DeviceKind, Limits
from ullage.config.settings import Settings
from ullage.memory.device import DeviceMemory
from ullage.memory.host import HostMemory
from ullage.messages.errors import LoadError

_OLDEST_CAPABILITY = (8, 0)


def choose_device(settings: Settings) -> DeviceKind:
    if settings.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    return settings.device


def open_device(
    kind: DeviceKind, settings: Settings, limits: Limits, first_index: int, rank: int, root_pid: int
) -> DeviceMemory:
    if kind == "cpu":
        return HostMemory(root_pid, settings.memory_limit, limits.max_queued_bytes)

    needed, present = first_index + settings.tensor_parallel_size, torch.cuda.device_count()
    if needed > present:
        raise LoadError(
            f"tensor_parallel_size {settings.tensor_parallel_size} from GPU {first_index} needs {needed} "
            f"GPU(s), but torch {torch.__version__} sees {present}. Check the driver, CUDA_VISIBLE_DEVICES "
            'and that torch is a CUDA build, or set device to "cpu".'
        )
    index = first_index + rank
    if (capability := torch.cuda.get_device_capability(index)) < _OLDEST_CAPABILITY:
        raise LoadError(
            f"GPU {index} has compute capability {capability[0]}.{capability[1]}, and the kernels need 8.0 "
            '(Ampere) or newer. Use another GPU, or set device to "cpu".'
        )
    from ullage.memory.cuda import CudaMemory  # imports Triton, which a CPU engine never needs

    memory = CudaMemory(index, settings.gpu_memory_utilization, settings.memory_limit)
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default stream
    return memory
