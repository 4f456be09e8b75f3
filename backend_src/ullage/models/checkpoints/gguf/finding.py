"""Which GGUF files the `model` setting names, if it names any."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ullage.config.file_names import split_gguf_type
from ullage.config.settings import Settings
from ullage.messages.errors import LoadError
from ullage.models.checkpoints.hub_repository import HubRepository
from ullage.models.checkpoints.sources import is_path, local_path
from ullage.models.checkpoints.weight_file import is_gguf, unreadable

MAX_PARTS = 256
TYPE_REMEDY = "Use the model's Q4_K_M, Q5_K_M, Q6_K, Q8_0 or Q4_0 file"

_PART = re.compile(r"-[0-9]{5}-of-(?P<count>[0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_HUB_FILE = re.compile(r"(?P<repository>[^/]+/[^/]+)/(?P<name>.+\.gguf)", re.IGNORECASE)
_UNREAD_TYPE = re.compile(
    r"(?<![a-z0-9])([IT]Q[1-4]_\w+|Q[23]_K\w*|Q4_0_[48]_[48]|MXFP4\w*)(?=\.gguf$)", re.IGNORECASE
)
_OTHER_WEIGHTS = frozenset(
    name + ending for name in ("model.safetensors", "pytorch_model.bin") for ending in ("", ".index.json")
)
# An image encoder, the statistics of a quantisation, or a hidden file.
_NO_MODEL = re.compile(r"mmproj|(^|/)imatrix[^/]*$|imatrix\.gguf$|(^|/)\.", re.IGNORECASE)
_MOST_LISTED = 40


@dataclass(frozen=True)
class GgufFiles:
    place: Path | HubRepository
    names: tuple[str, ...]  # within the place: one file, or the parts of a split one in order


def find_gguf(settings: Settings) -> GgufFiles | None:
    found = _find(settings)
    if not found and settings.load_format == "gguf":
        raise LoadError(
            f"load_format is 'gguf', but {settings.model} is no GGUF file. Check the path, or remove "
            "the setting."
        )
    if found and settings.load_format in ("safetensors", "pt"):
        raise LoadError(
            f"load_format is {settings.load_format!r}, but {settings.model} is GGUF. Remove the setting."
        )
    return found


def _find(settings: Settings) -> GgufFiles | None:
    model, is_asked = settings.model, "gguf" in (settings.load_format, settings.quantization)
    path, (stem, wanted_type) = local_path(model), split_gguf_type(model)
    if path and not path.is_dir():
        return GgufFiles(path.parent, _parts(path.name)) if is_gguf(path) else None
    if path:
        return _choose(path, _names_in(path), model, None, is_asked)
    if wanted_type and (path := local_path(stem)):
        return _choose(path, _names_of_type(path, wanted_type), stem, wanted_type, is_asked)
    if is_path(model):
        return None
    if named := _HUB_FILE.fullmatch(model):
        repository = HubRepository(named["repository"], settings.revision, settings.download_dir)
        names = _parts(_with_readable_type(named["name"]))
        repository.probe(names[0])
        return GgufFiles(repository, names)
    if model.lower().endswith(".gguf"):
        raise LoadError(
            f"model {model!r} does not exist. Give the path of a GGUF file, or one on the hub as "
            "owner/name/file.gguf or owner/name:Q4_K_M."
        )
    if not (wanted_type or is_asked or model.lower().endswith("gguf")):
        return None
    repository = HubRepository(stem, settings.revision, settings.download_dir)
    return _choose(repository, repository.file_names(), stem, wanted_type, is_asked)


def _choose(
    place: Path | HubRepository, names: Collection[str], label: str, wanted_type: str | None, is_asked: bool
) -> GgufFiles | None:
    found = [name for name in names if name.lower().endswith(".gguf") and not _NO_MODEL.search(name)]
    if not (wanted_type or is_asked) and (not found or _OTHER_WEIGHTS.intersection(names)):
        return None
    models = sorted({_parts(name)[0] for name in found})
    if not models:
        raise LoadError(
            f"{label} has no GGUF file. Choose one that has, or serve it without asking for gguf."
        )
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted_type or '')}\.gguf$", re.IGNORECASE)
    chosen = [name for name in models if not wanted_type or ending.search(_PART.sub("", name))]
    chosen = chosen or [name for name in models if name.lower().startswith(f"{wanted_type}/".lower())]
    if len(chosen) == 1:
        return GgufFiles(
            place, _parts(chosen[0] if isinstance(place, Path) else _with_readable_type(chosen[0]))
        )
    listed = chosen or models
    more = f" and {len(listed) - _MOST_LISTED} more" if len(listed) > _MOST_LISTED else ""
    raise LoadError(
        f"{label} has {'several GGUF files' if chosen else 'no GGUF file'}"
        f"{f' of type {wanted_type}' if wanted_type else ''}. "
        f"Name one, as in {label.rstrip('/')}/{listed[0]}. It has {', '.join(listed[:_MOST_LISTED])}{more}."
    )


def _names_of_type(folder: Path, wanted_type: str) -> list[str]:
    """Large models keep each type's files in a folder of its name."""
    names = _names_in(folder)
    inner = [name for name in names if name.lower() == wanted_type.lower() and (folder / name).is_dir()]
    return names + [f"{parent}/{name}" for parent in inner for name in _names_in(folder / parent)]


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except PermissionError:  # files may still be open to whoever knows their names
        return []
    except OSError as error:
        raise unreadable(folder, error) from None


def _parts(name: str) -> tuple[str, ...]:
    if not (part := _PART.search(name)):
        return (name,)
    if not 1 <= (count := int(part["count"])) <= MAX_PARTS:
        raise LoadError(f"{name} is one of {count} parts, and the limit is {MAX_PARTS}. Merge them.")
    return tuple(_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1))


def _with_readable_type(name: str) -> str:
    if unread := _UNREAD_TYPE.search(_PART.sub("", PurePosixPath(name).name)):
        raise LoadError(f"{name} is of type {unread[0].upper()}, which is not supported. {TYPE_REMEDY}.")
    return name
