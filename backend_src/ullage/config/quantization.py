"""Which matrices of a checkpoint are quantised, and how."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

MatrixRole = Literal["embedding", "head", "layer"]


class Scheme(Struct, frozen=True, kw_only=True):
    """How one matrix is stored."""

    packing: str


class StoredQuantization(Struct, frozen=True, kw_only=True):
    """Read from the weight files' headers when there are files, and otherwise from the config."""

    method: str  # vLLM's name for it
    schemes: dict[str, Scheme]

    def scheme_of(self, names: Sequence[str], role: MatrixRole = "layer") -> Scheme | None:
        """The scheme of the matrix that has one of these names when it is in floats, or None if it is.

        `{}` in a name stands for every expert, and asks for the scheme that they all have.
        """
        return next((self.schemes[name] for name in names if name in self.schemes), None)
