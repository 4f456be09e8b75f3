"""The ratios as one SVG: a panel for each model, a group of bars for each workload."""

import math
from html import escape

from benchmarks.contenders import NAMES, PAIRS
from benchmarks.results import ModelResults, Ratio, Results, ratio
from benchmarks.workloads import WORKLOADS

_COLOURS = dict(zip(PAIRS, ("#0072b2", "#009e73", "#e69f00"), strict=True))  # distinct to the colour-blind
_WIDTH, _AXIS_LEFT, _AXIS_WIDTH, _BAR_HEIGHT = 780, 180, 540, 16

Bars = dict[tuple[str, str], Ratio]


def svg(results: Results) -> str:
    panels = {model: groups for model, found in results.models.items() if (groups := _groups(found))}
    every_group = [bars for groups in panels.values() for bars in groups.values()]
    top = math.ceil(max((bar.highest for bars in every_group for bar in bars.values()), default=1))
    unit = _AXIS_WIDTH / top

    title = (
        f"Tokens per second as a multiple of the peer's: {results.processor}, {results.thread_count} threads"
    )
    shapes = [_text(16, 26, title, 'font-weight="bold" font-size="15"')]
    shapes.append(
        _text(16, 46, "Bars are medians over alternating rounds; lines span the rounds.", 'fill="#555"')
    )
    shown = [pair for pair in PAIRS if any(pair in bars for bars in every_group)]
    for position, (ours, peer) in enumerate(shown):
        left = 16 + 260 * position
        shapes.append(f'<rect x="{left}" y="60" width="12" height="12" fill="{_COLOURS[ours, peer]}"/>')
        shapes.append(_text(left + 17, 70, f"{NAMES[ours]} ÷ {NAMES[peer]}"))

    y = 106
    for model, groups in panels.items():
        shapes.append(_text(16, y, model, 'font-weight="bold"'))
        panel_top = y = y + 10
        drawn = []
        for name, bars in groups.items():
            drawn.append(
                _text(_AXIS_LEFT - 10, y + 8 + len(bars) * _BAR_HEIGHT / 2, name, 'text-anchor="end"')
            )
            for pair, bar in bars.items():
                drawn += _bar(bar, y + 4, unit, _COLOURS[pair])
                y += _BAR_HEIGHT
            y += 10
        for tick in range(top + 1):
            x = _AXIS_LEFT + tick * unit
            shapes.append(_line(x, panel_top, x, y, "#333" if tick == 1 else "#ddd"))
            shapes.append(_text(x, y + 14, f"{tick}×", 'text-anchor="middle" fill="#555"'))
        shapes += drawn
        y += 44

    size = f'width="{_WIDTH}" height="{y - 16}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def _groups(found: ModelResults) -> dict[str, Bars]:
    groups = {}
    for name, workload in WORKLOADS.items():
        series = found.workloads.get(name, {})
        if bars := {pair: bar for pair in PAIRS if (bar := ratio(series, *pair))}:
            groups[workload.title] = bars
    return groups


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
