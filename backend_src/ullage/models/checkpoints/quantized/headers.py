"""Finds each matrix's scheme from the tensors that the files hold, since configs' lists are unreliable.

Nothing is refused here. A matrix whose tensors fit no scheme gets the config's, and the loader then says
which of them is missing or has the wrong shape.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import prod

import numpy as np
from msgspec.structs import replace
from safetensors import safe_open

from ullage.config.quantization import Scheme, StoredQuantization, with_expert
from ullage.models.checkpoints.quantized.methods import FP8, INT8, MXFP4, NVFP4
from ullage.models.checkpoints.quantized.parts import BYTE_SCALES, ceil_div, codes_per_word, group_count
from ullage.models.checkpoints.weight_file import FLOAT_BYTES, StoredTensor

_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales", "_weight_scale")
_FACTOR_SUFFIXES = (*_SCALE_SUFFIXES, "_zero_point", ".scales")
_BY_INPUT = ("awq", "gptq", "gptq_v2")
# A word of the middle code, or of that less one, at 4 and 8 bits.
_MIDDLE_WORDS = (0x88888888, 0x77777777, 0x80808080, 0x7F7F7F7F)


def from_headers(declared: StoredQuantization, tensors: Sequence[StoredTensor]) -> StoredQuantization:
    headers = _Headers(declared, tensors)
    alike: defaultdict[str, dict[str, Scheme | None]] = defaultdict(dict)
    for name, scheme in headers.matrices():
        alike[with_expert(name, "{}")][name] = scheme
    schemes: dict[str, Scheme | None] = {}
    for shared_name, each in alike.items():
        first, *others = set(each.values())
        schemes |= each if others else {shared_name: first}
    return StoredQuantization(
        method=declared.method, schemes={name: scheme for name, scheme in schemes.items() if scheme}
    )


def unquantized_dtype(tensors: Iterable[StoredTensor]) -> str | None:
    """That of the largest matrix left in floats. Scales and routers often have another than the model's."""
    floats = (
        each for each in tensors if each.dtype in FLOAT_BYTES and not each.name.endswith(_FACTOR_SUFFIXES)
    )
    largest = max(floats, key=lambda tensor: prod(tensor.shape), default=None)
    return largest.dtype if largest else None


class _Headers:
    def __init__(self, declared: StoredQuantization, tensors: Sequence[StoredTensor]) -> None:
        self._tensors = {tensor.name: tensor for tensor in tensors}
        # The last rule is the most general.
        self._declared = list(dict.fromkeys(rule.scheme for rule in reversed(declared.rules) if rule.scheme))
        # One answer for the whole checkpoint, so that matrices which are held as one agree. Both are
        # checked against each matrix as it is read.
        self._symmetric = all(scheme.symmetric for scheme in self._declared)
        if any(scheme.packing in _BY_INPUT for scheme in self._declared):  # early configs have `sym` wrong
            self._symmetric = all(map(_are_middle_codes, _words(tensors, ".qzeros")))
        self._reordered = any(scheme.activation_order for scheme in self._declared) and any(
            (np.diff(table) < 0).any() for table in _words(tensors, "g_idx")
        )

    def matrices(self) -> Iterator[tuple[str, Scheme | None]]:
        """By the name that each would have in floats."""
        for name, tensor in self._tensors.items():
            if len(tensor.shape) < 2 or name.endswith(_FACTOR_SUFFIXES):
                continue
            suffix = next(filter(name.endswith, ("_packed", "_blocks")), "")
            if name.endswith(".qweight"):
                module = name.removesuffix(".qweight")
                yield f"{module}.weight", self._by_input(module, tensor)
            elif tensor.dtype in ("F8_E4M3", "I8", "U8") or suffix:
                yield name.removesuffix(suffix), self._by_output(name.removesuffix(suffix), suffix, tensor)
            elif tensor.dtype in FLOAT_BYTES:
                yield name, None

    def _by_input(self, module: str, codes: StoredTensor) -> Scheme | None:
        choices = [scheme for scheme in self._declared if scheme.packing in _BY_INPUT]
        scales, zeros = (self._tensors.get(f"{module}.{part}") for part in ("scales", "qzeros"))
        if not (choices and scales and zeros and len(scales.shape) == len(zeros.shape) == 2):
            return next(iter(choices), None)

        def fits(scheme: Scheme) -> bool:
            per_word = codes_per_word(scheme)
            columns = codes.shape[0] * (1 if scheme.packing == "awq" else per_word)
            expected = (group_count(scheme, columns), ceil_div(scales.shape[1], per_word))
            return (scales.shape[0], zeros.shape[1]) == expected

        scheme = next(filter(fits, choices), choices[0])
        return replace(
            scheme,
            scale_dtype=scales.dtype if scales.dtype in FLOAT_BYTES else scheme.scale_dtype,
            symmetric=self._symmetric,
            activation_order=self._reordered and scheme.group_size > 0,
        )

    def _by_output(self, name: str, suffix: str, codes: StoredTensor) -> Scheme | None:
        usual = self._declared[0].scale_suffix if self._declared else "_scale"
        scale_suffix = next((each for each in _SCALE_SUFFIXES if name + each in self._tensors), usual)
        scales = self._tensors.get(name + scale_suffix)
        if codes.dtype == "U8":
            has_global = any(name + each in self._tensors for each in ("_scale_2", "_global_scale"))
            is_nvfp4 = scales.dtype == "F8_E4M3" if scales else has_global
            return replace(NVFP4 if is_nvfp4 else MXFP4, codes_suffix=suffix, scale_suffix=scale_suffix)
        if suffix:
            choices = self._word_choices(name, codes)
        else:
            plain = FP8 if codes.dtype == "F8_E4M3" else INT8
            choices = [
                each for each in self._declared if (each.packing, each.codes) == ("bytes", plain.codes)
            ]
            choices.append(plain)
        if not choices:
            return None
        scheme = next((each for each in choices if scales and _fits(each, codes, scales)), choices[0])
        if scales and (scales.dtype in FLOAT_BYTES or scales.dtype in BYTE_SCALES):
            scheme = replace(scheme, scale_dtype=BYTE_SCALES.get(scales.dtype, scales.dtype))
        has_zeros, has_order = (name + part in self._tensors for part in ("_zero_point", "_g_idx"))
        may_be_symmetric = any(each.symmetric for each in choices if each in self._declared)
        return replace(
            scheme,
            scale_suffix=scale_suffix,
            symmetric=self._symmetric or scheme.codes == "e4m3" or (may_be_symmetric and not has_zeros),
            activation_order=self._reordered and scheme.group_size > 0 and has_order,
        )

    def _word_choices(self, name: str, codes: StoredTensor) -> list[Scheme]:
        """The shapes do not tell 4 bits from 8, but a small tensor beside them has the matrix's width."""
        choices = [scheme for scheme in self._declared if scheme.packing == "words"]
        shape = self._tensors.get(f"{name}_shape")
        is_readable = shape and shape.dtype in ("I32", "I64") and shape.shape == (len(codes.shape),)
        if not (shape and is_readable and len({scheme.codes for scheme in choices}) > 1):
            return choices
        with safe_open(shape.path, framework="numpy") as file:
            columns = int(file.get_tensor(shape.name)[-1])
        return [
            each for each in choices if ceil_div(columns, codes_per_word(each)) == codes.shape[-1]
        ] or choices


def _fits(scheme: Scheme, codes: StoredTensor, scales: StoredTensor) -> bool:
    """Whether there are as many scales as the scheme's groups would need."""
    *stack, rows, columns = codes.shape
    count = prod(scales.shape)
    if not scheme.group_size:  # a stack of experts may be transposed
        return count in (1, prod(stack), prod(stack) * rows, prod(stack) * columns if stack else 1)
    columns *= codes_per_word(scheme) if scheme.packing == "words" else 1
    return count == prod(stack) * ceil_div(rows, scheme.group_rows) * group_count(scheme, columns)


def _words(tensors: Iterable[StoredTensor], suffix: str) -> Iterator[np.ndarray]:
    """The values of each int32 tensor whose name ends so. They are a small share of a file."""
    found = (tensor for tensor in tensors if tensor.name.endswith(suffix) and tensor.dtype == "I32")
    for path, in_file in groupby(found, key=lambda tensor: tensor.path):
        with safe_open(path, framework="numpy") as file:
            yield from (file.get_tensor(tensor.name).ravel() for tensor in in_file)


def _are_middle_codes(words: np.ndarray) -> bool:
    return any((words.view(np.uint32) == middle).all() for middle in _MIDDLE_WORDS)
