"""Reads single keys of a quantisation config. Null means the same as an absent key."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from ullage.config.quantization import Scheme

Config = Mapping[str, Any]

MAX_GROUP_SIZE = 2**16


class MalformedError(ValueError):
    """A value that means nothing, as against one that is not implemented."""


def read_key(config: Config, key: str, kind: Any, default: Any) -> Any:
    """Configs are edited by hand, so "128" and 128.0 are 128, and "false" is false."""
    try:
        return default if config.get(key) is None else msgspec.convert(config[key], kind, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedError(f"{key} is {_shown(config, key)}, which is not valid ({error})") from None


def choice_of(config: Config, key: str, *choices: Any, required: bool = False) -> Any:
    """The first choice is the default. Case does not matter."""
    value, listed = read_key(config, key, type(choices[0]), None), ", ".join(map(str, choices))
    if value is None and required:
        raise MalformedError(f"{key} is null or absent, but must be one of {listed}")
    if value is None:
        return choices[0]
    for choice in choices:
        if str(choice).lower() == str(value).lower():
            return choice
    raise unsupported(config, key, f"only {listed}")


def refuse_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key) and str(config[key]).lower() != "false":
            raise unsupported(config, key)


def group_size_of(config: Config, key: str, default: int) -> int:
    size = read_key(config, key, int, default)
    if size != -1 and not _is_group_size(size):
        raise unsupported(config, key, f"only -1, or a multiple of 16 up to {MAX_GROUP_SIZE:,}")
    return max(size, 0)


def in_blocks(scheme: Scheme, config: Config, key: str) -> Scheme:
    rows, columns = read_key(config, key, tuple[int, int], (0, 0))
    if not (_is_group_size(columns) and (rows == 1 or _is_group_size(rows))):
        raise unsupported(config, key, f"only multiples of 16 up to {MAX_GROUP_SIZE:,}, or one row")
    return replace(scheme, group_rows=rows, group_size=columns)


def _is_group_size(size: int) -> bool:
    return 0 < size <= MAX_GROUP_SIZE and size % 16 == 0


def unsupported(config: Config, key: str, hint: str = "") -> ValueError:
    return ValueError(
        f"{key} is {_shown(config, key)}, which is not supported" + (f" ({hint})" if hint else "")
    )


def _shown(config: Config, key: str) -> str:
    return textwrap.shorten(json.dumps(config.get(key)), 60, placeholder=" ...")
