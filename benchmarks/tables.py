"""The results in Markdown."""

import statistics

from benchmarks.contenders import NAMES, PAIRS
from benchmarks.results import ModelResults, Ratio, Results, Series, ratio
from benchmarks.workloads import WORKLOADS


def markdown(results: Results) -> str:
    blocks = [f"{results.processor}, {results.thread_count} threads."]
    for model, found in results.models.items():
        blocks += [f"### {model}", *_model_blocks(found)]
    return "\n\n".join(blocks) + "\n"


def _model_blocks(found: ModelResults) -> list[str]:
    measured = {
        each.title: found.workloads[name] for name, each in WORKLOADS.items() if name in found.workloads
    }
    present = [name for name in NAMES if any(name in series for series in measured.values())]
    pairs = [(ours, peer) for ours, peer in PAIRS if ours in present and peer in present]
    blocks = []
    if pairs:
        head = ["Median ratio (range; rounds)", *(f"{NAMES[ours]} ÷ {NAMES[peer]}" for ours, peer in pairs)]
        rows = [
            [title, *(_ratio(ratio(series, *pair)) for pair in pairs)] for title, series in measured.items()
        ]
        blocks.append(_table(head, rows))
    if present:
        rows = [[title, *(_rate(series.get(name)) for name in present)] for title, series in measured.items()]
        starts = [found.starts.get(name) for name in present]
        times = [
            f"{each.first_answer_seconds:.1f} s{'' if each.alone else ' †'}" if each else ""
            for each in starts
        ]
        shares = [found.idle_core_shares.get(name) for name in present]
        rows.append(["Start to first answer", *times])
        rows.append(["Idle, share of a core", *("" if share is None else f"{share:.1%}" for share in shares)])
        blocks.append(_table(["Median tokens/s", *(NAMES[name] for name in present)], rows))
        if any(start and not start.alone for start in starts):
            blocks.append("† While other servers were starting on the same cores.")
    if found.ceilings:
        ceilings = ", ".join(f"{value:,.0f} {unit}" for unit, value in found.ceilings.items())
        blocks.append(f"The machine's ceilings in this run: {ceilings}.")
    return blocks


def _ratio(found: Ratio | None) -> str:
    if found is None:
        return ""
    spread = f"{found.lowest:.2f} to {found.highest:.2f}; " if found.round_count > 1 else ""
    return f"**{found.median:.2f}×** ({spread}{found.round_count})"


def _rate(series: Series | None) -> str:
    if series is None or not series.tokens_per_second:
        return "failed" if series and series.error else ""
    settings = "" if series.settings == "defaults" else f" ({series.settings})"
    failure = ", then failed" if series.error else ""
    return f"{statistics.median(series.tokens_per_second):.1f}{settings}{failure}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))
