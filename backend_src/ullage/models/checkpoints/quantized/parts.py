"""The types and sizes of a quantised matrix's parts, for code with and without torch."""

from ullage.config.quantization import Scheme

# Scales of one byte: by their type in a file, the type that they are held in.
BYTE_SCALES = {"U8": "float8_e8m0fnu", "F8_E8M0": "float8_e8m0fnu", "F8_E4M3": "float8_e4m3fn"}


def codes_per_word(scheme: Scheme) -> int:
    return 8 if scheme.codes == "uint4" else 4


def group_count(scheme: Scheme, column_count: int) -> int:
    return ceil_div(column_count, scheme.group_size) if scheme.group_size else 1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
