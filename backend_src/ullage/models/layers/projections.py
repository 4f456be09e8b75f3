"""Several projections of one input, written side by side."""

from collections.abc import Sequence

from torch import Tensor

from ullage_kernels.interface import Kernels
from ullage_kernels.operands import Matrix


class Projections:
    """Neighbours in one format are one matrix, and so one product. A GGUF file's values often differ."""

    def __init__(self, kernels: Kernels, matrices: Sequence[Matrix]) -> None:
        self._kernels, self._matrices = kernels, matrices
        self._widths = [matrix.rows for matrix in matrices]
        self.width = sum(self._widths)

    def forward(self, x: Tensor, out: Tensor) -> None:
        for matrix, columns in zip(self._matrices, out.split(self._widths, dim=1), strict=True):
            self._kernels.linear(x, matrix, columns)
