"""A GGUF file's metadata and its table of tensors, read without importing torch."""

import math
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField
from numpy.typing import NDArray

from ullage.messages.errors import LoadError
from ullage.models.checkpoints.weight_file import GGUF_MAGIC, refuse_lfs_pointer, unreadable

MAX_HEADER_BYTES = 64 * 2**20
MAX_ENTRIES = 2**14  # of keys, and of tensors
MAX_ARRAY_LENGTH = 2**21

_PREAMBLE = struct.Struct("<4sIQQ")
_LENGTH = struct.Struct("<Q")


class TruncatedError(LoadError):
    def __init__(self, label: object) -> None:
        super().__init__(f"{label} is truncated or damaged. Delete it, and download or copy it again.")


@dataclass(frozen=True)
class Strings:
    """An array of strings, still as the file has it, because only the tokenizer needs them."""

    count: int
    packed: bytes

    def __iter__(self) -> Iterator[str]:
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.packed, end)[0]
            yield self.packed[start:end].decode(errors="replace")


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: str  # ggml's name, such as Q4_K
    shape: tuple[int, ...]  # in torch's order
    start: int  # in the file
    row_bytes: int

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: Mapping[str, Any]
    tensors: tuple[TensorEntry, ...]


def read_header(path: Path) -> Header:
    """Of a whole file, which must hold every tensor that it lists."""
    refuse_lfs_pointer(path)
    header = _parse(path, path)
    size = path.stat().st_size
    if any(tensor.start + tensor.byte_count > size for tensor in header.tensors):
        raise TruncatedError(path)
    return header


def read_streamed_header(chunks: Iterable[bytes], label: str) -> Header:
    """Takes no more of the chunks than it needs."""
    with tempfile.NamedTemporaryFile() as start:
        for chunk in chunks:
            start.write(chunk)
            start.flush()
            try:
                return _parse(Path(start.name), label)
            except TruncatedError:
                if start.tell() > MAX_HEADER_BYTES:
                    break
    raise TruncatedError(label)


def _parse(path: Path, label: object) -> Header:
    try:
        with path.open("rb") as file:
            _check_preamble(file.read(_PREAMBLE.size), label)
        reader = _Reader(path)
        return Header({key: _value(field) for key, field in reader.fields.items()}, reader.entries)
    except (EOFError, struct.error):
        raise TruncatedError(label) from None
    except OSError as error:
        raise unreadable(path, error) from None
    except LoadError:
        raise
    except (ValueError, KeyError) as error:
        raise LoadError(f"{label} is damaged: {str(error)[:200]}. Download or convert it again.") from None


def _check_preamble(preamble: bytes, label: object) -> None:
    magic, version, tensor_count, key_count = _PREAMBLE.unpack(preamble)
    if magic != GGUF_MAGIC:
        raise LoadError(f"{label} is not a GGUF file: it starts with {magic!r}. Download it again.")
    if version and not version & 0xFFFF:
        raise LoadError(f"{label} is big-endian. Use the model's little-endian file, which is the usual one.")
    if version not in (2, 3):
        raise LoadError(
            f"{label} is GGUF version {version}, and only 2 and 3 are read. Convert the model again with "
            "llama.cpp's convert_hf_to_gguf.py."
        )
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise ValueError(
            f"it lists {tensor_count:,} tensors and {key_count:,} keys, and the limit is {MAX_ENTRIES:,}"
        )


def _value(field: ReaderField) -> Any:
    last = field.parts[-1]
    if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
        return Strings(int(field.parts[-2][0]), last.tobytes())
    if field.types[0] == GGUFValueType.ARRAY:
        return np.array(last)
    if field.types[0] == GGUFValueType.STRING:
        return last.tobytes().decode(errors="replace")
    # The shortest decimal that rounds to a float32 is the number that the original config had.
    return float(str(last[0])) if field.types[0] == GGUFValueType.FLOAT32 else last[0].item()


class _Reader(GGUFReader):
    """The library believes every count, and spends seconds making an array of each word of a vocabulary."""

    entries: tuple[TensorEntry, ...]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        end = int(offset) + np.dtype(dtype).itemsize * int(count)
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header would be longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        if end > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        length, start = self._get(orig_offs + 4, np.uint64), orig_offs + 12
        count = int(length[0])
        if count > MAX_ARRAY_LENGTH or item_type == GGUFValueType.ARRAY:
            raise ValueError(f"an array is nested, or has more than the limit of {MAX_ARRAY_LENGTH:,} items")
        if item_type == GGUFValueType.STRING:
            items = self._get(start, np.uint8, self._strings_end(start, count) - start)
        else:
            items = self._get(start, self.gguf_scalar_to_np[item_type], count)
        return 12 + items.nbytes, [length, items], [1], [GGUFValueType.ARRAY, item_type]

    def _strings_end(self, offset: int, count: int) -> int:
        data = self.data.data
        for _ in range(count):
            offset += _LENGTH.size + _LENGTH.unpack_from(data, offset)[0]
            if offset > MAX_HEADER_BYTES:
                break
        return offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.entries = tuple(_entry(field, int(start_offs)) for field in fields)


def _entry(field: ReaderField, data_start: int) -> TensorEntry:
    *_, dimensions, (type_id,), (offset,) = field.parts
    if not 1 <= len(dimensions) <= 4 or not dimensions.all():
        raise ValueError(f"tensor {field.name!r} is empty, or has more than 4 axes")
    shape, start = tuple(dimensions[::-1].tolist()), data_start + int(offset)
    if type_id not in GGML_QUANT_SIZES:
        return TensorEntry(field.name, f"ggml's type {type_id}", shape, start, 0)
    block_size, block_bytes = GGML_QUANT_SIZES[type_id]
    if shape[-1] % block_size or start % 4:
        raise ValueError(f"tensor {field.name!r} is not aligned, or its rows are not whole blocks")
    row_bytes = shape[-1] // block_size * block_bytes
    return TensorEntry(field.name, GGMLQuantizationType(type_id).name, shape, start, row_bytes)
