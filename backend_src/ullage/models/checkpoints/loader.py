"""Copying tensors from weight files into reserved buffers: all accounted for first, then in small slabs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from ullage.messages.errors import LoadError
from ullage.messages.progress import ByteProgress
from ullage.models.checkpoints.mapped_file import MappedFile
from ullage.models.checkpoints.weight_file import FLOAT_BYTES, StoredTensor

SLAB_ELEMENTS = 2**19  # 2 MiB in float32


@dataclass(frozen=True, kw_only=True)
class WeightSlice:
    """A rectangle of one stored tensor, and where it goes. Either range may have a step.

    A vector counts as a single row, and a tensor of more axes as a row for each index of its first.
    """

    name: str
    shape: tuple[int, ...]  # of the whole tensor, or of one expert's matrix
    rows: range
    columns: range
    write: Callable[[int, Tensor], None]  # given a row's offset within the slice, and a slab from there on
    held_dtype: torch.dtype
    transposed: bool = False  # the file holds the transpose of `shape`
    expert: tuple[int, int] | None = None  # (index, count): the file stacks `count` such matrices

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.shape[::-1] if self.transposed else self.shape
        return (self.expert[1], *shape) if self.expert else shape


class WeightFiles:
    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self.folder = folder
        self.tensors: dict[str, StoredTensor] = {}
        self._files = {folder / name: MappedFile(folder / name) for name in names}
        for file in self._files.values():
            for tensor in file.tensors:
                first = self.tensors.setdefault(tensor.name, tensor)
                if first is not tensor:
                    raise LoadError(
                        f"Tensor {tensor.name!r} is in both {first.path} and {tensor.path}. The shards may "
                        "be from different saves: copy the model again into an empty folder."
                    )

    def load(self, slices: Sequence[WeightSlice], *, unused: Sequence[str]) -> None:
        """Every tensor in the files must be wanted by a slice, or match one of the globs in `unused`."""
        self._check_names({wanted.name for wanted in slices}, unused)
        located = [(wanted, self._locate(wanted)) for wanted in slices]
        located.sort(key=lambda pair: (str(pair[1].path), pair[1].position))  # so that a disk reads forwards
        total_bytes = sum(
            len(wanted.rows) * len(wanted.columns) * FLOAT_BYTES[stored.dtype] for wanted, stored in located
        )
        progress = ByteProgress("Loading weights", total_bytes)
        for path, in_file in groupby(located, key=lambda pair: pair[1].path):
            for wanted, stored in in_file:
                for offset, slab in self._read(wanted, stored):
                    _check_range(slab, wanted)
                    wanted.write(offset, slab)
                    progress.advance(slab.nbytes)
            self._files[path].unmap()

    def holds_same(self, first: WeightSlice, second: WeightSlice) -> bool:
        """Whether two slices of one size have equal values."""
        one, other = (self._read(wanted, self._locate(wanted)) for wanted in (first, second))
        return all(torch.equal(a.float(), b.float()) for (_, a), (_, b) in zip(one, other, strict=True))

    def _read(self, wanted: WeightSlice, stored: StoredTensor) -> Iterator[tuple[int, Tensor]]:
        file, columns = self._files[stored.path], wanted.columns
        view = file.view(stored.name).reshape(stored.shape)
        matrix = torch.atleast_2d(view[wanted.expert[0]] if wanted.expert else view).flatten(1)
        if wanted.transposed:
            matrix = matrix.T
        for offset, rows in slabs(wanted.rows, len(columns)):
            yield offset, file.copy(matrix[_as_slice(rows), _as_slice(columns)])

    def _check_names(self, wanted: set[str], unused: Sequence[str]) -> None:
        faults = []
        if missing := wanted - self.tensors.keys():
            faults.append(f"lack {_first_few(missing)}")
        left_over = self.tensors.keys() - wanted
        if extra := {name for name in left_over if not any(fnmatchcase(name, glob) for glob in unused)}:
            faults.append(f"hold {_first_few(extra)}, for which the model has no place")
        if faults:
            raise LoadError(
                f"The weights in {self.folder} {', and '.join(faults)}. Is config.json their own?"
            )

    def _locate(self, wanted: WeightSlice) -> StoredTensor:
        stored, expected = self.tensors[wanted.name], wanted.stored_shape
        if stored.dtype not in FLOAT_BYTES:
            raise LoadError(
                f"Tensor {wanted.name!r} in {stored.path} is {stored.dtype}. Use a checkpoint in "
                f"{', '.join(FLOAT_BYTES)}."
            )
        if stored.shape != expected:
            raise LoadError(
                f"Tensor {wanted.name!r} in {stored.path} has shape {list(stored.shape)}, where config.json "
                f"implies {list(expected)}. Check that they belong together."
            )
        return stored


def slabs(rows: range, width: int) -> Iterator[tuple[int, range]]:
    """Runs of rows that are small enough to convert at once, each with its offset from the first."""
    step = max(SLAB_ELEMENTS // max(width, 1), 1)
    return ((offset, rows[offset : offset + step]) for offset in range(0, len(rows), step))


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _check_range(slab: Tensor, wanted: WeightSlice) -> None:
    if wanted.held_dtype == torch.float16 != slab.dtype:
        lowest, highest = slab.aminmax()
        largest = max(-float(lowest), float(highest))
        if largest > torch.finfo(torch.float16).max:
            raise LoadError(
                f"Tensor {wanted.name!r} reaches {largest:.3g}, which float16 cannot hold. Set dtype to "
                "bfloat16 or float32."
            )


def _first_few(names: set[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:4]))
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4} more"
