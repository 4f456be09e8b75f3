"""Qwen's three rotary positions: time, height and width. In text they are equal, and it is a plain rope."""

from typing import Any

import msgspec

from ullage.models.families.base import Natural
from ullage.models.families.rope_scaling import without

Sections = tuple[Natural, Natural, Natural]


def plain_rope_values(values: dict[str, Any]) -> dict[str, Any]:
    kept = without(values, "mrope_section", "mrope_interleaved")
    return {
        key: "default" if key.endswith("type") and value == "mrope" else value for key, value in kept.items()
    }


def axes_in_runs(values: dict[str, Any], default: Sections, pair_count: int) -> tuple[int, ...]:
    sections = _sections(values, default, interleaved=False)
    if sum(sections) != pair_count:
        raise ValueError(f"mrope_section is {list(sections)}, but must add up to half a head, {pair_count}")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))


def axes_in_turn(values: dict[str, Any], default: Sections, pair_count: int) -> tuple[int, ...]:
    """Height and width take every third pair until their sections are used up, and time has the rest."""
    sections = _sections(values, default, interleaved=True)
    return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pair_count))


def _sections(values: dict[str, Any], default: Sections, *, interleaved: bool) -> Sections:
    if values.get("mrope_interleaved", interleaved) is not interleaved:
        raise ValueError(f"mrope_interleaved must be {str(interleaved).lower()} in this family")
    try:
        sections: Sections = msgspec.convert(values.get("mrope_section", default), Sections)
    except msgspec.ValidationError:
        raise ValueError("mrope_section must be three whole numbers") from None
    return sections
