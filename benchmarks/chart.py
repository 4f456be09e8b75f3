"""One model's ratios as an SVG: a group of bars for each width, with its accuracy beside it."""

import math
from html import escape
from pathlib import Path

from benchmarks.contenders import OURS
from benchmarks.results import Ratio, Results, WidthResults, ratio
from benchmarks.widths import WIDTHS, Width

_COLOURS = {"A": "#0072b2", "B": "#009e73", "C": "#e69f00"}  # distinct to the colour-blind
_WIDTH, _AXIS_LEFT, _AXIS_WIDTH, _ACCURACY_LEFT, _BAR_HEIGHT = 780, 170, 390, 620, 18
_TOP, _TICK = 70, 0.5
_BOLD, _GREY = 'font-weight="bold"', 'fill="#555"'


def svg(results: Results, model: str) -> str:
    widths = results.models[model].widths
    groups = {
        width: bars for name, width in WIDTHS.items() if name in widths and (bars := _bars(widths[name]))
    }
    highest = max((bar.highest for bars in groups.values() for bar in bars.values()), default=1)
    tick_count = math.ceil(max(highest, 1) / _TICK)
    unit = _AXIS_WIDTH / (tick_count * _TICK)

    drawn, y = [], _TOP
    for width, bars in groups.items():
        found = widths[width.name]
        drawn.append(_text(16, y + 12, width.title, _BOLD))
        y += _BAR_HEIGHT
        for position, line in enumerate(_accuracy(width, found)):
            drawn.append(_text(_ACCURACY_LEFT, y + 13 + position * _BAR_HEIGHT, line))
        for name, bar in bars.items():
            drawn.append(_text(_AXIS_LEFT - 8, y + 13, found.workloads[name].title, 'text-anchor="end"'))
            drawn += _bar(bar, y, unit, _COLOURS[name])
            y += _BAR_HEIGHT
        y += 10

    title = f"{Path(model).name}: tokens a second as a multiple of the fastest peer's"
    method = "Bars are medians over alternating rounds; lines span the rounds."
    shapes = [
        _text(16, 26, title, f'{_BOLD} font-size="15"'),
        _text(16, 46, f"{results.processor}, {results.thread_count} threads. {method}", _GREY),
    ]
    if any(widths[width.name].accuracy for width in groups):
        shapes.append(_text(_ACCURACY_LEFT, _TOP - 4, "KL from float32", _BOLD))
        shapes.append(_text(_ACCURACY_LEFT, _TOP + 11, "(lower is better)", _GREY))
    for multiple in (tick * _TICK for tick in range(tick_count + 1)):
        x = _AXIS_LEFT + multiple * unit
        shapes.append(_line(x, _TOP, x, y, "#333" if multiple == 1 else "#ddd"))
        shapes.append(_text(x, y + 14, f"{multiple:g}×", f'text-anchor="middle" {_GREY}'))

    size = f'width="{_WIDTH}" height="{y + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, *drawn, "</svg>\n"])


def _bars(found: WidthResults) -> dict[str, Ratio]:
    measured = [name for name in _COLOURS if name in found.workloads]
    return {name: bar for name in measured if (bar := ratio(found.workloads[name].series))}


def _accuracy(width: Width, found: WidthResults) -> list[str]:
    return [
        f"{'Ullage' if name == OURS else width.gguf_type}: {accuracy.mean:.3g}"
        for name, accuracy in found.accuracy.items()
    ]


def _bar(bar: Ratio, y: float, unit: float, colour: str) -> list[str]:
    height = _BAR_HEIGHT - 2
    lowest, highest = _AXIS_LEFT + bar.lowest * unit, _AXIS_LEFT + bar.highest * unit
    return [
        f'<rect x="{_AXIS_LEFT}" y="{y}" width="{bar.median * unit:.1f}" height="{height}" fill="{colour}"/>',
        _line(lowest, y + height / 2, highest, y + height / 2, "#111"),
        _text(highest + 6, y + height - 3, f"{bar.median:.2f}×"),
    ]


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'
