"""Single values as people type them. Each reader raises a ValueError that says what would do instead."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal

Reader = Callable[[object], object]

_QUANTITY = re.compile(r"([-+]?[\d.][\d.,_ ]{0,30}(?:[eE][-+]?\d{1,2})?) *([A-Za-z%]*)", re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([,_ ]\d{3})+")
_DOT_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_COUNT_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}  # as vLLM reads them
_MILLISECOND_UNITS = {"": 1000, "ms": 1, "s": 1000, "sec": 1000, "m": 60_000, "min": 60_000, "h": 3_600_000}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def text(value: object) -> str:
    if not isinstance(value, str) or _UNPRINTABLE.search(value.strip()):
        raise ValueError("expected one line of text in quotes, with no control characters")
    return value.strip()


def flag(value: object) -> bool:
    spelt = str(value).strip().lower()
    if spelt not in _FLAGS:
        raise ValueError("expected true or false")
    return _FLAGS[spelt]


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> Reader:
    def read(value: object) -> str:
        spelt = str(value).strip().lower()
        name = (aliases or {}).get(spelt, spelt)
        if name not in names:
            raise ValueError(f"not supported. Use one of: {', '.join(names)}")
        return name

    return read


def count(low: int, high: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        expected = f"expected a whole number from {low:,} to {high:,}"
        number, unit = _quantity(value, expected)
        if isinstance(value, str) and _DOT_GROUPED.fullmatch(value.strip()):
            raise ValueError("the dot may mark thousands or decimals. Write the digits alone")
        if unit not in _COUNT_UNITS:
            raise ValueError(expected)
        number *= _COUNT_UNITS[unit]
        if not low <= number <= high or number % 1:
            raise ValueError(expected)
        return int(number)

    return read


def size_bytes(value: object) -> int:
    expected = 'expected a size from 1 MB to 1000 TB with its unit, such as "3GiB" or "512MB"'
    number, unit = _quantity(value, expected)
    if unit and _AMBIGUOUS.fullmatch(str(value).strip().removesuffix(unit).rstrip()):
        raise ValueError(
            "the separator may mark thousands or decimals. Write a whole number of a smaller unit"
        )
    number *= _BYTE_UNITS.get(unit.lower(), 0)
    if not 10**6 <= number <= 10**15:
        raise ValueError(expected)
    return int(number)


def fraction(value: object) -> float:
    expected = 'expected a fraction above 0 and at most 1, such as 0.9 or "90%"'
    number, unit = _quantity(value, expected)
    number = number * {"": 100, "%": 1}.get(unit, 0) / 100
    if not 0 < number <= 1:
        raise ValueError(expected)
    return float(number)


def seconds(value: object) -> float:
    expected = 'expected a time above 0 and at most a week, in seconds or such as "90s" or "5min"'
    number, unit = _quantity(value, expected)
    number = number * _MILLISECOND_UNITS.get(unit.lower(), 0) / 1000
    if not 0 < number <= 7 * 24 * 3600:
        raise ValueError(expected)
    return float(number)


def _quantity(value: object, expected: str) -> tuple[Decimal, str]:
    """A finite number, and the unit written after it."""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return Decimal(str(value)), ""
    match = _QUANTITY.fullmatch(" ".join(value.split())) if isinstance(value, str) else None
    if match is None:
        raise ValueError(expected)
    digits = match[1].rstrip()
    digits = re.sub("[,_ ]", "", digits) if _GROUPED.fullmatch(digits) else digits.replace(",", ".")
    try:
        return Decimal(digits), match[2]
    except ArithmeticError:
        raise ValueError(expected) from None
