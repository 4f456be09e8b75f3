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


def read_key(config: Config, key: str, kind: Any, default: Any) -> Any:
    try:
        return default if config.get(key) is None else msgspec.convert(config[key], kind)
    except msgspec.ValidationError as error:
        raise unsupported(config, key, str(error)) from None


def choice_of(config: Config, key: str, *choices: Any, required: bool = False) -> Any:
    """The first choice is the default. Case does not matter."""
    if config.get(key) is None and not required:
        return choices[0]
    for choice in choices:
        if str(choice).lower() == str(config.get(key)).lower():
            return choice
    raise unsupported(config, key, f"only {', '.join(map(str, choices))}")


def refuse_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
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
    found = textwrap.shorten(json.dumps(config.get(key)), 60, placeholder=" ...")
    return ValueError(f"{key} is {found}, which is not supported" + (f" ({hint})" if hint else ""))
