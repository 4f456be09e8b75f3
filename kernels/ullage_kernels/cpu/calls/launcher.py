"""What every call needs: scratch, threads, and a way to run now or be recorded."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ullage_kernels.cpu.language.target import LANES, NAME
from ullage_kernels.cpu.language.threads import ThreadPool
from ullage_kernels.interface import Bounds, Kernels
from ullage_kernels.scratch import Reserve

_Call = tuple[Callable[[Any], None], Any]  # compiled code, and its job


class Launcher(Kernels):
    activation_dtype = torch.float32

    def __init__(self, bounds: Bounds, scratch: Reserve) -> None:
        super().__init__(bounds, scratch)
        self._addresses: dict[str, int] = {}  # of the scratch buffers, by name
        self._recording: list[_Call] | None = None

    def record(self, issue: Callable[[], None]) -> Callable[[], None]:
        """Building the jobs is most of the Python in a decode step, and for one shape they never change."""
        calls: list[_Call] = []
        self._recording = calls
        issue()
        self._recording = None

        def replay() -> None:
            for code, job in calls:
                code(job)

        return replay

    @cached_property
    def _pool(self) -> ThreadPool:
        logging.getLogger("ullage").info(
            "CPU kernels: %d threads, %d lanes a vector, for %s", self.bounds.thread_count, LANES, NAME
        )
        return ThreadPool(self.bounds.thread_count)

    def _require(self, name: str, element_count: int, dtype: torch.dtype) -> None:
        self._scratch.require(name, element_count, dtype)
        self._addresses[name] = self._scratch[name].data_ptr()

    def _run(self, code: Callable[[Any], None], job: Any) -> None:
        if self._recording is None:
            code(job)
        else:
            self._recording.append((code, job))


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
