"""What can be learned about a weight file, and found wrong with it, without importing torch."""

import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ullage.messages.errors import LoadError

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
GGUF_MAGIC = b"GGUF"

_SAFETENSORS_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    position: int  # among the tensors of its file
    dtype: str
    shape: tuple[int, ...]


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise unreadable(path, error) from None
    if start.startswith(b"version https://git-lfs"):
        raise LoadError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder."
        )


def is_gguf(path: Path) -> bool:
    """By its start too, since Ollama and the hub's cache name files by their hashes."""
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
    except OSError as error:
        raise unreadable(path, error) from None


def check_weight_file(path: Path) -> None:
    if path.suffix == ".safetensors":
        list_safetensors(path)
    else:
        check_torch_archive(path)


def list_safetensors(path: Path) -> list[StoredTensor]:
    refuse_lfs_pointer(path)
    tensors = []
    try:
        with safe_open(path, framework="numpy") as file:
            for position, name in enumerate(file.offset_keys()):
                entry = file.get_slice(name)
                dtype = _SAFETENSORS_FLOATS.get(entry.get_dtype(), entry.get_dtype())
                tensors.append(StoredTensor(name, path, position, dtype, tuple(entry.get_shape())))
    except SafetensorError as error:
        raise LoadError(
            f"{path} is truncated or damaged ({error}). Delete it, and download or copy it again."
        ) from None
    except OSError as error:
        raise unreadable(path, error) from None
    return tensors


def check_torch_archive(path: Path) -> None:
    """A mapped `torch.load` misreads compressed tensors, and holds all of another byte order in memory."""
    refuse_lfs_pointer(path)
    try:
        with zipfile.ZipFile(path) as archive:
            for record in archive.infolist():
                name = record.filename.partition("/")[2]
                if name.startswith("data/") and record.compress_type != zipfile.ZIP_STORED:
                    raise not_plain_tensors(path)
                if name == "byteorder" and archive.open(record).read(8) != sys.byteorder.encode():
                    raise not_plain_tensors(path)
    except LoadError:
        raise
    except Exception as error:  # zipfile raises whatever the bytes lead it to
        raise LoadError(
            f"{path} is truncated or damaged, or was saved in the format of torch before 1.6. "
            "Download it again, or convert the model to safetensors."
        ) from error


def not_plain_tensors(path: Path) -> LoadError:
    return LoadError(f"{path} is not tensors as torch.save writes them. Convert the model to safetensors.")


def unreadable(path: Path, error: OSError) -> LoadError:
    return LoadError(f"{path} cannot be read: {error.strerror or error}.")
