"""The results in Markdown."""

import statistics
from collections.abc import Callable

from benchmarks.contenders import NAMES, OURS
from benchmarks.results import Accuracy, ModelResults, Results, Rounds, Series, WidthResults, ratio
from benchmarks.widths import WIDTHS, Width
from benchmarks.workloads import WORKLOADS

_Widths = dict[Width, WidthResults]


def markdown(results: Results) -> str:
    blocks = [f"{results.processor}, {results.thread_count} threads."]
    for model, found in results.models.items():
        blocks += [f"### {model}", *_model_blocks(found)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _model_blocks(found: ModelResults) -> list[str]:
    widths = {width: found.widths[name] for name, width in WIDTHS.items() if name in found.widths}
    ceilings = ", ".join(f"{value:,.0f} {unit}" for unit, value in found.ceilings.items())
    return [
        _by_workload("Ullage ÷ the fastest peer: median (range; rounds)", widths, _ratio),
        _by_workload("Ullage's share of the bandwidth, and of the arithmetic rate", widths, _shares),
        ceilings and f"The machine's ceilings in the last run: {ceilings}.",
        _by_server(widths),
        _accuracy(widths),
    ]


def _by_workload(corner: str, widths: _Widths, cell: Callable[[Rounds], str]) -> str:
    titles = {
        (name, found.workloads[name].title): None
        for name in WORKLOADS
        for found in widths.values()
        if name in found.workloads
    }
    rows = []
    for width, found in widths.items():
        cells = {(name, rounds.title): cell(rounds) for name, rounds in found.workloads.items()}
        rows.append([width.title, *(cells.get(key, "") for key in titles)])
    return _table([corner, *(title for _, title in titles)], rows)


def _by_server(widths: _Widths) -> str:
    rows = []
    for width, found in widths.items():
        lines = {
            rounds.title: {name: _rate(series) for name, series in rounds.series.items()}
            for rounds in found.workloads.values()
        }
        lines["start to first answer"] = {k: f"{v:.1f} s" for k, v in found.first_answer_seconds.items()}
        lines["idle, share of a core"] = {k: f"{v:.1%}" for k, v in found.idle_core_shares.items()}
        rows += [[f"{width.title}, {k}", *(v.get(name, "") for name in NAMES)] for k, v in lines.items()]
    return _table(["Median tokens/s", *NAMES.values()], rows)


def _accuracy(widths: _Widths) -> str:
    measured: dict[str, Accuracy] = {
        f"{NAMES[name]} {(width.quantization or '16-bit') if name == OURS else width.gguf_type}": accuracy
        for width, found in widths.items()
        for name, accuracy in found.accuracy.items()
    }
    texts = list({text: None for each in measured.values() for text in each.means_by_text})
    rows = []
    for name, each in measured.items():
        figures = [each.mean, *map(each.means_by_text.get, texts), each.percentile_99]
        rows.append([name, *("" if x is None else f"{x:.3g}" for x in figures), f"{each.same_top_token:.1%}"])
    return _table(["KL divergence from float32", "Mean", *texts, "99th percentile", "Same top token"], rows)


def _ratio(rounds: Rounds) -> str:
    if (found := ratio(rounds.series)) is None:
        return ""
    spread = f"{found.lowest:.2f}–{found.highest:.2f}; " if found.round_count > 1 else ""
    return f"**{found.median:.2f}** ({spread}{found.round_count})"


def _shares(rounds: Rounds) -> str:
    rates = rounds.series[OURS].tokens_per_second
    if not rates or rounds.limits is None:
        return ""
    rate = statistics.median(rates)
    return f"{rate / rounds.limits.bandwidth:.0%}, {rate / rounds.limits.arithmetic:.0%}"


def _rate(series: Series) -> str:
    if not series.tokens_per_second:
        return "failed" if series.error else ""
    settings = "" if series.settings == "defaults" else f" ({series.settings})"
    ending = ", then failed" if series.error else ", one round" if series.outpaced else ""
    return f"{statistics.median(series.tokens_per_second):.1f}{settings}{ending}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    """Without the rows and columns that have only a heading."""
    rows = [row for row in rows if any(row[1:])]
    kept = [column for column in range(len(head)) if any(row[column] for row in rows)]
    lines = (head, ["---"] * len(head), *rows) if rows else ()
    return "\n".join(f"| {' | '.join(cells[column] for column in kept)} |" for cells in lines)
