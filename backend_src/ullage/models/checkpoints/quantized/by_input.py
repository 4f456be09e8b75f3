"""GPTQ and AWQ, which store a matrix as [inputs, outputs] with its codes in 32-bit words."""

from collections.abc import Mapping

from torch import Tensor

from ullage.models.checkpoints.quantized.grouped import GroupedPacking, covering, unpacked
from ullage.models.checkpoints.quantized.packing import Part, PartView, StoredMatrix
from ullage.models.checkpoints.quantized.parts import ceil_div
from ullage.models.checkpoints.weight_file import FLOAT_BYTES
from ullage_kernels.quantized_rows import QuantizedRows

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs, within their word


class _ByInput(GroupedPacking):
    def _parts(self, matrix: StoredMatrix, codes_shape: tuple[int, int]) -> dict[str, Part]:
        module, rows = matrix.name.removesuffix(".weight"), matrix.shape[0]
        groups = self.group_count(matrix.shape[-1])
        return {
            "codes": Part(f"{module}.qweight", ["I32"], [codes_shape]),
            "scales": Part(f"{module}.scales", FLOAT_BYTES, [(groups, rows)]),
            "zeros": Part(f"{module}.qzeros", ["I32"], [(groups, ceil_div(rows, self.per_word))]),
        }


class Awq(_ByInput):
    """A word holds eight outputs."""

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        return self._parts(matrix, (matrix.shape[-1], ceil_div(matrix.shape[0], 8)))

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        words, within = covering(rows, 8)

        def outputs(part: PartView) -> Tensor:
            return unpacked(part[:, words], 4).T.unflatten(0, (-1, 8))[:, _AWQ_PLACES].flatten(0, 1)[within]

        return self.checked(outputs(parts["codes"]), [parts["scales"][:, rows].T], outputs(parts["zeros"]))


class Gptq(_ByInput):
    """A word of codes holds neighbouring inputs, and a word of zeros neighbouring outputs."""

    def parts(self, matrix: StoredMatrix) -> Mapping[str, Part]:
        module, rows, columns = matrix.name.removesuffix(".weight"), matrix.shape[0], matrix.shape[-1]
        return self._parts(matrix, (ceil_div(columns, self.per_word), rows)) | {
            "order": Part(f"{module}.g_idx", ["I32"], [(columns,)], not self.scheme.activation_order),
            # AutoGPTQ gave a bias of zeros to each layer that has none.
            "bias": Part(f"{module}.bias", FLOAT_BYTES, [(rows,)], optional=True),
        }

    def read(self, matrix: StoredMatrix, parts: Mapping[str, PartView], rows: slice) -> QuantizedRows:
        codes = unpacked(parts["codes"][:, rows].T, self.bits)[:, : matrix.shape[1]]
        words, within = covering(rows, self.per_word)
        zero_words = parts["zeros"][:, words]
        if self.scheme.packing == "gptq":
            # The first version stores each zero less one, and a zero of 0 borrows from the next in its word.
            zero_words = zero_words + (0x11111111 if self.bits == 4 else 0x01010101)
        zeros = unpacked(zero_words, self.bits).T[within]
        return self.checked(codes, [parts["scales"][:, rows].T], zeros, parts.get("order"))
