"""The files of an output folder: the results, their tables, and a chart for each model."""

from pathlib import Path

from benchmarks import chart, results, tables


def write_report(found: results.Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    results.save(found, folder)
    (folder / "results.md").write_text(tables.markdown(found), encoding="utf-8")
    for model in found.models:
        (folder / f"{Path(model).name}.svg").write_text(chart.svg(found, model), encoding="utf-8")
