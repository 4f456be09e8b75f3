"""What the loader asks of each way to store a quantised matrix."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from ullage_kernels.formats import QuantizedFormat
from ullage_kernels.quantized_rows import QuantizedRows

# How the names end of what a checkpoint stores to quantise activations and the KV cache. None is needed.
ACTIVATION_PARTS = (
    *(f"{side}_{part}" for side in ("input", "output") for part in ("scale", "global_scale", "zero_point")),
    *(f".{side}_{part}" for side in ("q", "k", "v", "kv", "prob") for part in ("scale", "zero_point")),
    *("activation_scale", "input_scale_ub", ".k_proj.k_bias", ".v_proj.v_bias"),
)


@dataclass(frozen=True, kw_only=True)
class StoredMatrix:
    """A tensor as the checkpoint would have it in floats."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, or of one expert's matrix
    transposed: bool = False  # the file holds the transpose of `shape`
    expert: tuple[int, int] | None = None  # (index, count): the file stacks `count` such matrices

    @property
    def stored_shape(self) -> tuple[int, ...]:
        shape = self.shape[::-1] if self.transposed else self.shape
        return (self.expert[1], *shape) if self.expert else shape


@dataclass(frozen=True)
class Part:
    """One of the tensors that hold a matrix, and what it may look like."""

    name: str
    dtypes: Collection[str]
    shapes: Collection[tuple[int, ...]]
    optional: bool = False


class PartView(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any) -> Tensor:
        """Read what these numbers and slices pick, and no more of the file."""


class Packing(Protocol):
    def format(self, column_count: int) -> QuantizedFormat:
        """The format that holds a whole matrix of that width without changing a value."""

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        """Each under a key of the packing's own choosing."""

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        """All the columns of any run of rows. A `ValueError` says what is wrong with their values."""
