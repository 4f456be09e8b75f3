"""A GGUF file's tensors, as views of one mapping of it."""

import mmap
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ullage.models.checkpoints.gguf.header import read_header
from ullage.models.checkpoints.gguf.tensors import FLOAT_TYPES, ROPE_DIVISORS, as_stored


class GgufMapping:
    def __init__(self, path: Path) -> None:
        self._path = path
        entries = [entry for entry in read_header(path).tensors if entry.name != ROPE_DIVISORS]
        self.tensors = [as_stored(entry, path) for entry in entries]
        self._entries = {stored.name: entry for stored, entry in zip(self.tensors, entries, strict=True)}

    def open(self) -> Callable[[str], Tensor]:
        """The mapping lasts as long as the function and its views. Being read-only, it may exceed memory."""
        with self._path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            whole = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8)

        def view(name: str) -> Tensor:
            entry = self._entries[name]
            dtype = getattr(torch, FLOAT_TYPES.get(entry.type, "uint8"))
            return whole[entry.start :][: entry.byte_count].view(dtype).view(*entry.shape[:-1], -1)

        return view
